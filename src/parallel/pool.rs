//! A fork-join thread pool with two schedulers.
//!
//! - **Work stealing** runs on rayon. Tasks may start further tasks, and a fork does not allocate. One resident rayon
//!   job receives the forks, because the queue behind `rayon::ThreadPool::install` allocates every 63 calls.
//! - **Spin-waiting** is for thousands of forks of tens of microseconds each. rayon's workers would sleep between
//!   those, and its stealing would move rows between the cores' caches. Here the caller is thread 0, idle workers spin
//!   for [`SPIN_TIMEOUT`], and each thread starts on the same range of tasks in every fork.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use super::float_mode::in_standard_mode;
use super::job_slot::{Job, JobSlot, lock};
use crate::error::{Error, Result, error};
use crate::memory::ensure_headroom;

/// Each worker's name starts with this.
pub const THREAD_PREFIX: &str = "nystep-";
/// How long a spin-waiting worker waits for the next fork before it sleeps.
const SPIN_TIMEOUT: Duration = Duration::from_millis(1);

/// Prepares the thread that calls it. A new pool runs it on one worker at a time, after all workers have started, so
/// that no other allocation falls between a check for free memory and the allocation that it covers.
type WarmUp = fn() -> Result<()>;

/// Workers run in the standard floating-point mode, and are joined on drop.
pub struct ThreadPool {
    slot: Arc<JobSlot>,
    /// `None` for the spin-waiting scheduler.
    rayon_pool: Option<rayon::ThreadPool>,
    workers: Vec<JoinHandle<()>>,
    /// The process that owns the workers. A forked child inherits the pool without them.
    process_id: u32,
}

impl ThreadPool {
    fn without_workers() -> Self {
        Self { slot: Arc::default(), rayon_pool: None, workers: Vec::new(), process_id: std::process::id() }
    }

    /// Starts `thread_count` workers. The caller of [`Self::fork`] sleeps while they run.
    pub fn with_work_stealing(thread_count: usize, warm_up: WarmUp) -> Result<Self> {
        ensure_headroom(thread_count * (16 << 10), "the threads' queues")?;
        let mut pool = Self::without_workers();
        let rayon_pool = rayon::ThreadPoolBuilder::new()
            .num_threads(thread_count)
            .spawn_handler(|worker| pool.spawn_worker(worker.index(), || worker.run()))
            .build()
            .map_err(|cause| create_spawn_error(thread_count, cause))?;
        // The first attempt to steal registers the thread with crossbeam, which allocates.
        rayon_pool.broadcast(|_| rayon::yield_now());
        run_warm_up(warm_up, |job| _ = rayon_pool.broadcast(|context| job(context.index())))?;
        let slot = pool.slot.clone();
        rayon_pool.spawn(move || slot.run_worker(0, Duration::ZERO));
        pool.rayon_pool = Some(rayon_pool);
        // Returns once the resident job has started, so that no start-up allocation comes later.
        pool.fork(1, &|_| {});
        Ok(pool)
    }

    /// Starts `thread_count - 1` workers. The caller of [`Self::fork`] is the remaining thread.
    pub fn with_spin_waiting(thread_count: usize, warm_up: WarmUp) -> Result<Self> {
        let mut pool = Self::without_workers();
        for index in 1..thread_count {
            let slot = pool.slot.clone();
            pool.spawn_worker(index, move || slot.run_worker(index, SPIN_TIMEOUT))
                .map_err(|cause| create_spawn_error(thread_count, cause))?;
        }
        let broadcast = |job: Job| pool.slot.run(job, pool.workers.len(), true);
        broadcast(&|_| {});
        run_warm_up(warm_up, broadcast)?;
        Ok(pool)
    }

    /// Fails unless there is memory for the worker's stack and its start-up allocations.
    fn spawn_worker(&mut self, index: usize, main: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
        const STACK_BYTES: usize = 2 << 20;
        ensure_headroom(STACK_BYTES, "a thread's stack").map_err(|_| std::io::ErrorKind::OutOfMemory)?;
        let builder = std::thread::Builder::new().name(format!("{THREAD_PREFIX}{index}"));
        self.workers.push(builder.spawn(|| in_standard_mode(|_| main()))?);
        Ok(())
    }

    /// False in a forked child.
    pub fn is_alive(&self) -> bool {
        self.process_id == std::process::id()
    }

    /// Runs tasks `0..task_count` and waits for them. A task must not call this method. With work stealing, it may
    /// call [`fork_nested`].
    pub fn fork(&self, task_count: usize, task: Job) {
        if self.rayon_pool.is_some() {
            return self.slot.run(&|_| fork_nested(task_count, task), 1, false);
        }
        let thread_count = self.workers.len() + 1;
        if thread_count == 1 || task_count == 1 {
            return (0..task_count).for_each(task);
        }
        let get_first_task = |thread_index: usize| thread_index * task_count / thread_count;
        let cursors: Vec<_> = (0..thread_count).map(get_first_task).map(AtomicUsize::new).collect();
        // A thread runs its own range of tasks, and then what remains of the other threads' ranges.
        let run_tasks = |thread_index: usize| {
            for owner in (thread_index..thread_count).chain(0..thread_index) {
                let end = get_first_task(owner + 1);
                while let index = cursors[owner].fetch_add(1, Ordering::Relaxed)
                    && index < end
                {
                    task(index);
                }
            }
        };
        self.slot.run(&run_tasks, 0, true);
    }

    /// Like [`Self::fork`], and returns the tasks' results in order.
    pub fn map<R: Send + Sync>(&self, task_count: usize, task: impl Fn(usize) -> R + Sync) -> Vec<R> {
        let results: Vec<_> = (0..task_count).map(|_| OnceLock::new()).collect();
        self.fork(task_count, &|index| drop(results[index].set(task(index))));
        results.into_iter().map(|result| result.into_inner().expect("every task ran")).collect()
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        let workers = std::mem::take(&mut self.workers);
        let rayon_pool = self.rayon_pool.take();
        if !self.is_alive() {
            // Their locks may be held by threads that this process does not have.
            return std::mem::forget((workers, rayon_pool));
        }
        self.slot.close();
        drop(rayon_pool);
        // Joined, so that the caller may unload the library afterwards.
        workers.into_iter().for_each(|worker| drop(worker.join()));
    }
}

fn create_spawn_error(thread_count: usize, cause: impl std::fmt::Display) -> Error {
    error!(OutOfMemory, "cannot start {thread_count} threads: {cause}")
}

/// `broadcast` runs a job on every thread. Returns the first error.
fn run_warm_up(warm_up: WarmUp, broadcast: impl FnOnce(Job)) -> Result<()> {
    let result = Mutex::new(Ok(()));
    broadcast(&|_| {
        let mut result = lock(&result);
        if result.is_ok() {
            *result = warm_up();
        }
    });
    result.into_inner().expect("`broadcast` forwards a panic")
}

/// Runs tasks `0..task_count` from within a task of a work-stealing pool. They may start further tasks.
pub fn fork_nested(task_count: usize, task: Job) {
    fn bisect(tasks: Range<usize>, task: Job) {
        if tasks.len() <= 1 {
            return tasks.for_each(task);
        }
        let middle = tasks.start + tasks.len() / 2;
        rayon::join(|| bisect(tasks.start..middle, task), || bisect(middle..tasks.end, task));
    }
    bisect(0..task_count, task);
}

/// The index of the calling thread, which must be a worker of a work-stealing pool.
pub fn get_worker_index() -> usize {
    rayon::current_thread_index().expect("the calling thread is a worker")
}

/// The number of cores that the process may use.
pub fn get_core_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    const CONSTRUCTORS: [fn(usize, WarmUp) -> Result<ThreadPool>; 2] =
        [ThreadPool::with_work_stealing, ThreadPool::with_spin_waiting];

    #[test]
    fn every_task_runs_once_whether_workers_spin_or_sleep() {
        for create_pool in CONSTRUCTORS {
            let pool = create_pool(4, || Ok(())).unwrap();
            for task_count in 0..200 {
                let run_counts: Vec<_> = (0..task_count).map(|_| AtomicUsize::new(0)).collect();
                pool.fork(task_count, &|index| _ = run_counts[index].fetch_add(1, Ordering::Relaxed));
                assert!(run_counts.into_iter().all(|count| count.into_inner() == 1));
                std::thread::sleep(SPIN_TIMEOUT * if task_count % 50 == 0 { 3 } else { 0 });
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        for create_pool in CONSTRUCTORS {
            let pool = create_pool(3, || Ok(())).unwrap();
            let panic =
                catch_unwind(AssertUnwindSafe(|| pool.fork(9, &|index| assert!(index != 7, "in a task"))));
            assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"in a task"));
            assert_eq!(pool.map(3, |index| index), [0, 1, 2]);
        }
    }

    #[test]
    fn a_failed_warm_up_fails_the_constructor() {
        for create_pool in CONSTRUCTORS {
            assert!(create_pool(3, || Err(error!(OutOfMemory, "in a warm-up"))).is_err());
        }
    }
}
