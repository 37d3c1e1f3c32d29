//! Who blocks whom on the coordinator, on segments and in queues.
