use bytemuck::Pod;

/// A server process's memory, as seen from a probe or from the agent.
pub trait Memory {
    /// Reads a value. It is `None` if the page is not mapped.
    fn value<T: Pod>(&self, address: u64) -> Option<T>;

    /// Fills a buffer. It returns false if the page is not mapped.
    fn fill(&self, address: u64, into: &mut [u8]) -> bool;

    /// Copies a C string, cut to fit with its terminator; an unreadable one comes out empty.
    fn text(&self, address: u64, into: &mut [u8]);

    /// Reads a pointer. It is 0 if the page is not mapped, which makes the next step along a chain fail too.
    fn pointer(&self, address: u64) -> u64 {
        self.value(address).unwrap_or(0)
    }
}
