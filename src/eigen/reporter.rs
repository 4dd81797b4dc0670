//! Calls the caller's progress callback, and records its cancellation.

use std::time::{Duration, Instant};

use super::output::Progress;
use crate::error::Result;
use crate::parallel::FloatMode;

/// It is called between the short steps of a long computation, and fails to interrupt that.
pub type Poll<'a> = dyn FnMut() -> Result<()> + 'a;

pub struct Reporter<'a> {
    callback: Option<&'a mut dyn FnMut(&Progress) -> bool>,
    /// The minimum time before each call.
    interval: Duration,
    caller_mode: FloatMode,
    last_report: Instant,
    /// Once it is set, every later phase of the solve stops at its first report.
    pub is_cancelled: bool,
}

impl<'a> Reporter<'a> {
    pub fn new(
        callback: Option<&'a mut dyn FnMut(&Progress) -> bool>,
        interval: Duration,
        caller_mode: FloatMode,
    ) -> Self {
        Self { callback, interval, caller_mode, last_report: Instant::now(), is_cancelled: false }
    }

    /// Whether [`Self::report`] would call the callback.
    pub fn is_due(&self) -> bool {
        self.is_due_after(Duration::ZERO)
    }

    /// Like [`Self::is_due`], with an interval of at least `min_interval`.
    pub fn is_due_after(&self, min_interval: Duration) -> bool {
        self.callback.is_some()
            && !self.is_cancelled
            && self.last_report.elapsed() >= self.interval.max(min_interval)
    }

    /// Calls the callback if it is due. Returns whether to continue.
    pub fn report(&mut self, progress: &Progress) -> bool {
        if self.is_due()
            && let Some(callback) = &mut self.callback
        {
            self.is_cancelled = !self.caller_mode.run(|| callback(progress));
            self.last_report = Instant::now();
        }
        !self.is_cancelled
    }
}
