//! Posts each hit to the webhook, from a thread that nothing else waits for.

mod message;
mod queue;
mod sender;
mod url;

pub use message::Notification;
pub use queue::{Webhook, WebhookCounts};
pub use url::WebhookUrl;
