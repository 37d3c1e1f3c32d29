//! Whom and what statements are charged to on Greenplum.
