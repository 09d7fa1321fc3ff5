//! Reads a paged list as a stream.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};
use keylane_core::limits::PAGE_SIZE;

use super::Admin;
use crate::{Error, proto::Paged};

/// A list that is fetched one page at a time, as it is read. The pages are not a snapshot, so items
/// that change in the meantime can be missed.
#[must_use = "a list is fetched only as it is read"]
pub struct Pages<T>(BoxStream<'static, Result<T, Error>>);

impl Admin {
    /// Returns the items on all pages of a list request. The request's paging fields are ignored.
    pub fn list<R: Paged>(&self, request: R) -> Pages<R::Item> {
        let admin = self.clone();
        let pages = stream::try_unfold(Some(String::new()), move |token| {
            let (admin, request) = (admin.clone(), request.clone());
            async move {
                let Some(token) = token else { return Ok(None) };
                let page = admin.call(request.with_page(PAGE_SIZE as u32, token)).await?;
                let (items, next_token) = R::split_page(page);
                let next_token = Some(next_token).filter(|token| !token.is_empty());
                Ok(Some((stream::iter(items).map(Ok), next_token)))
            }
        });
        Pages(pages.try_flatten().boxed())
    }
}

impl<T: Send + 'static> Pages<T> {
    /// Reads the whole list.
    pub async fn all(self) -> Result<Vec<T>, Error> {
        self.0.try_collect().await
    }

    /// Reads at most `count` items.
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
