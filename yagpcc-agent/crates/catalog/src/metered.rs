//! Measures the CPU time that a future uses.

use std::{future::poll_fn, pin::pin, time::Duration};

use nix::time::ClockId;

fn thread_cpu() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

/// Runs a future, and adds its CPU time to `used`. Each of its turns is measured by itself, since other tasks run
/// in between, and the next turn may be on another thread.
pub async fn metered<T>(used: &mut Duration, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    poll_fn(|context| {
        let before = thread_cpu();
        let outcome = future.as_mut().poll(context);
        *used += thread_cpu().saturating_sub(before);
        outcome
    })
    .await
}
