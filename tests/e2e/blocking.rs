//! Who blocks whom, and by which statement.
