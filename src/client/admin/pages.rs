//! A paged list as a stream.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};

use super::Error;

/// A list that is fetched a page at a time, as it is read. Pages are not one snapshot: what changes
/// meanwhile may be missed.
#[must_use = "a list is fetched only as it is read"]
pub struct Pages<T>(BoxStream<'static, Result<T, Error>>);

impl<T: Send + 'static> Pages<T> {
    /// `fetch` turns a page token into that page and the next token.
    pub(super) fn new<F>(mut fetch: impl FnMut(String) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<(Vec<T>, String), Error>> + Send + 'static,
    {
        let pages = stream::try_unfold(Some(String::new()), move |token| {
            let page = token.map(&mut fetch);
            async move {
                let Some(page) = page else { return Ok(None) };
                let (items, next) = page.await?;
                let next = (!next.is_empty()).then_some(next);
                Ok(Some((stream::iter(items).map(Ok), next)))
            }
        });
        Self(pages.try_flatten().boxed())
    }

    /// Reads the whole list.
    pub async fn all(self) -> Result<Vec<T>, Error> {
        self.0.try_collect().await
    }

    /// Reads at most `count` entries.
    pub async fn first(self, count: usize) -> Result<Vec<T>, Error> {
        self.0.take(count).try_collect().await
    }
}

impl<T> Stream for Pages<T> {
    type Item = Result<T, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}
