//! Whom and what statements are charged to: application, client, role and tags.
