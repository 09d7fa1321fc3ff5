//! A reply channel that a test polls, without a runtime.

pub use futures_channel::mpsc::TryRecvError;
use futures_channel::oneshot;

pub struct Receiver<T> {
    channel: oneshot::Receiver<T>,
    /// A reply that `is_empty` took from the channel.
    peeked: Option<T>,
}

pub fn channel<T>() -> (oneshot::Sender<T>, Receiver<T>) {
    let (sender, channel) = oneshot::channel();
    (sender, Receiver { channel, peeked: None })
}

impl<T> Receiver<T> {
    pub fn try_recv(&mut self) -> Result<T, TryRecvError> {
        if let Some(reply) = self.peeked.take() {
            return Ok(reply);
        }
        self.channel.try_recv().map_err(|_| TryRecvError::Closed)?.ok_or(TryRecvError::Empty)
    }

    /// Whether a reply may still come.
    pub fn is_empty(&mut self) -> bool {
        self.try_recv().map(|reply| self.peeked = Some(reply)) == Err(TryRecvError::Empty)
    }
}
