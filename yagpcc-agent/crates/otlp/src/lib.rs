//! Exports statements as OpenTelemetry spans.
