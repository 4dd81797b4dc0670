//! Caches the compiled form of each program. Reports query it repeatedly, even before the first step.

use std::cell::RefCell;
use std::sync::Arc;

use crate::ir::Program;
use crate::plan::Plan;

struct CacheEntry<T> {
    program: Arc<Program>,
    compiled: Arc<T>,
}

pub struct ProgramCache<T>(RefCell<Vec<CacheEntry<T>>>);

impl<T> ProgramCache<T> {
    pub fn new() -> Self {
        Self(RefCell::default())
    }

    /// One for each of the plan's programs. Only those that are new go through `compile`.
    pub fn all(&self, plan: &Plan, compile: impl Fn(&Arc<Program>) -> T) -> Vec<Arc<T>> {
        let mut entries = self.0.borrow_mut();
        let reused_count = entries
            .iter()
            .zip(&plan.programs)
            .take_while(|(entry, new)| Arc::ptr_eq(&entry.program, new))
            .count();
        entries.truncate(reused_count);
        for program in &plan.programs[reused_count..] {
            entries.push(CacheEntry { program: program.clone(), compiled: Arc::new(compile(program)) });
        }
        entries.iter().map(|entry| entry.compiled.clone()).collect()
    }
}
