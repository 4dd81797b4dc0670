//! Passes a borrowed closure to worker threads without allocating, and forwards its panic to the caller.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A closure that takes an index: that of a task or of a thread.
pub type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Ignores poisoning: each critical section is a single assignment.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lets threads wait for a condition on sequentially consistent atomics.
#[derive(Default)]
struct Event {
    has_sleeper: AtomicBool,
    mutex: Mutex<()>,
    condvar: Condvar,
}

impl Event {
    /// Spins for at most `spin_timeout`, then sleeps.
    fn wait_until(&self, spin_timeout: Duration, condition: impl Fn() -> bool) {
        let start = Instant::now();
        while !condition() {
            if start.elapsed() < spin_timeout {
                std::thread::yield_now();
                continue;
            }
            let guard = lock(&self.mutex);
            self.has_sleeper.store(true, SeqCst);
            if !condition() {
                drop(self.condvar.wait(guard));
            }
        }
    }

    /// Must follow each change that can make a waiter's condition true.
    fn notify(&self) {
        if self.has_sleeper.load(SeqCst) && self.has_sleeper.swap(false, SeqCst) {
            drop(lock(&self.mutex));
            self.condvar.notify_all();
        }
    }
}

#[derive(Default)]
pub struct JobSlot {
    /// `post_count` and `start_count` change only under this lock.
    job: Mutex<Option<Job<'static>>>,
    post_count: AtomicUsize,
    /// The number of times that a worker has started a job.
    start_count: AtomicUsize,
    finish_count: AtomicUsize,
    is_busy: AtomicBool,
    is_closed: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    posted: Event,
    finished: Event,
}

impl JobSlot {
    /// Runs `job` on at least `min_worker_count` workers, and on any other that wakes in time. With `is_caller_worker`,
    /// this thread also runs it, as thread 0, and spins instead of sleeping. Panics if another call is in progress.
    pub fn run(&self, job: Job, min_worker_count: usize, is_caller_worker: bool) {
        assert!(!self.is_busy.swap(true, SeqCst), "a thread pool runs one job at a time");
        let spin_timeout = if is_caller_worker { Duration::MAX } else { Duration::ZERO };
        let wait_for =
            |count| self.finished.wait_until(spin_timeout, || self.finish_count.load(SeqCst) >= count);
        let min_finish_count = self.finish_count.load(SeqCst) + min_worker_count;
        let mut slot = lock(&self.job);
        // SAFETY: only the lifetime changes. Before this function returns or unwinds, it empties the slot and waits
        // for every worker that has started the job.
        *slot = Some(unsafe { std::mem::transmute::<Job, Job<'static>>(job) });
        self.post_count.fetch_add(1, SeqCst);
        drop(slot);
        self.posted.notify();
        if is_caller_worker {
            self.execute(job, 0);
        }
        wait_for(min_finish_count);
        *lock(&self.job) = None;
        wait_for(self.start_count.load(SeqCst));
        let panic = lock(&self.panic).take();
        self.is_busy.store(false, SeqCst);
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    fn execute(&self, job: Job, thread_index: usize) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| job(thread_index))) {
            lock(&self.panic).get_or_insert(panic);
        }
    }

    /// A worker's main loop. It runs each job at most once, and returns after [`Self::close`].
    pub fn run_worker(&self, thread_index: usize, spin_timeout: Duration) {
        let mut seen_count = 0;
        while !self.is_closed.load(SeqCst) {
            let slot = lock(&self.job);
            let post_count = self.post_count.load(SeqCst);
            let job = slot
                .filter(|_| post_count != seen_count)
                .inspect(|_| _ = self.start_count.fetch_add(1, SeqCst));
            drop(slot);
            seen_count = post_count;
            if let Some(job) = job {
                self.execute(job, thread_index);
                self.finish_count.fetch_add(1, SeqCst);
                self.finished.notify();
            }
            let has_changed = || self.post_count.load(SeqCst) != seen_count || self.is_closed.load(SeqCst);
            self.posted.wait_until(spin_timeout, has_changed);
        }
    }

    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.posted.notify();
    }
}
