//! Transactions, and the order of a session's statements.
