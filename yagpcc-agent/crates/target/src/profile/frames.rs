//! The frames that mark a folded stack. Such a stack is one line, with the outermost frame first and
//! semicolons between frames.

/// The outermost frame of a stack that was sampled while it ran.
pub const ON_CPU: &str = "on CPU";
/// The outermost frame of a stack that was sampled while it slept or waited for a CPU.
pub const OFF_CPU: &str = "off CPU";
/// The ending of a kernel frame's name, as flame graph tools know it.
pub const KERNEL_SUFFIX: &str = "_[k]";
