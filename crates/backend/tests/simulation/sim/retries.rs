//! Publishers that repeat a message, with its idempotency key, wherever they can.

use std::rc::Rc;

use nchan_backend::{Error, Host, Publication, RetentionOptions};
use nchan_protocol::{IdempotencyKey, LabelsBuf, Message, MessageId};
use tokio::sync::oneshot;

use super::client::channel;
use super::model::Model;
use super::server::{Process, Server};

/// Publishes a new message from two places at once. Each of them tries any worker of any server
/// until it has been accepted twice. The model fails if a subscriber gets it more than once.
pub fn publish_with_retries(
    model: &Rc<Model>,
    servers: &[Rc<Server>],
    name: &'static str,
    retention: RetentionOptions,
) {
    let number = model.publishing(name, "a publisher that retries");
    for _ in 0..2 {
        let (model, servers, world) = (model.clone(), servers.to_vec(), servers[0].world.clone());
        world.clone().spawn(async move {
            let (mut accepted, mut labels) = (0, LabelsBuf::default());
            labels.set_key(IdempotencyKey::new(number.to_string().as_bytes()).unwrap());
            while accepted < 2 {
                if let Some(process) = world.pick(&servers).any_worker() {
                    let attempt =
                        publish_labelled(&model, &process, (name, number), &labels, retention);
                    accepted += u32::from(attempt.await.is_ok());
                }
                world.pause(*world.pick(&[1, 100, 1500])).await;
                world.sleep(super::ms(1)).await;
            }
        });
    }
}

/// One attempt at the message with this number in the model. A repeat gives the first one's id.
pub async fn publish_labelled(
    model: &Rc<Model>,
    process: &Rc<Process>,
    (name, number): (&'static str, usize),
    labels: &LabelsBuf,
    retention: RetentionOptions,
) -> Result<MessageId, Error> {
    let body = number.to_string();
    let message = Message {
        body: body.as_bytes(),
        labels: labels.as_labels(),
        ..Message::default()
    };
    let reply = (process.backend()).publish(channel(name), &Publication::new(message, retention));
    let (model, server, (sender, outcome)) = (model.clone(), process.server(), oneshot::channel());
    process.spawn(Box::pin(async move {
        let answer = match reply.await {
            Ok(info) | Err(Error::Repeated(info)) => Ok(info.last_id),
            Err(error) => Err(error),
        };
        model.answered(number, &server, answer);
        sender.send(answer).ok();
    }));
    outcome.await.unwrap_or(Err(Error::Unavailable))
}
