//! How much attention the state of a session, a statement or a host deserves.

/// How a state is coloured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Bad,
    Warning,
    Good,
    Quiet,
}

impl Tone {
    /// The tone of a state, which may go on to name its cause, as "blocked by 7" does.
    pub fn of(state: &str) -> Self {
        let cause = state.split_once(" by ").or_else(|| state.split_once(" for "));
        match cause.map_or(state, |(state, _)| state) {
            "blocked" | "error" | "failed" | "orphaned" | "no agent" | "idle in transaction (aborted)" => {
                Self::Bad
            }
            "waiting"
            | "queued"
            | "idle in transaction"
            | "cancelling"
            | "canceled"
            | "suspect"
            | "blacklisted"
            | "probation"
            | "quiescing"
            | "limited"
            | "withheld"
            | "stopped" => Self::Warning,
            "active" | "running" | "alive" | "planning" => Self::Good,
            _ => Self::Quiet,
        }
    }
}
