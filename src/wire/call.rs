//! The unary calls that one node can send to a shard on another node.

use prost::Message;

use super::{PushBatch, internal};
use crate::{
    codec::{Decode, Encode},
    proto::{self as pb, with_admin_calls},
};

/// A request, and the type of its response.
pub trait Call: Encode + Decode + Clone + Send + Sync + 'static {
    /// The name of the request's message. It tells the other node how to decode the request.
    const KIND: &str;
    type Response: Message + Default + 'static;
}

/// A request for one page of a list.
pub trait Paged: Call {
    fn page_token(&mut self) -> &mut String;
    fn next_page_token(response: &mut Self::Response) -> &mut String;
}

/// Whether an admin RPC only reads, which its name tells. Every other one needs the `admin` right.
pub fn is_read(method: &str) -> bool {
    ["Get", "List", "Locate", "Peek"].iter().any(|verb| method.starts_with(verb))
}

macro_rules! calls {
    ($($module:ident::$Request:ident -> $Response:ty;)*) => {
        $(impl Call for $module::$Request {
            const KIND: &str = stringify!($Request);
            type Response = $Response;
        })*
    };
}

calls! {
    pb::CancelTimerRequest -> pb::CancelTimerResponse;
    pb::AckRequest -> pb::AckResponse;
    pb::NackRequest -> pb::NackResponse;
    pb::RenewRequest -> pb::RenewResponse;
    pb::ReleaseRequest -> pb::ReleaseResponse;
    internal::PullPart -> internal::Leases;
    internal::SendPart -> pb::PushResponse;
    internal::ClaimPart -> internal::Leases;
    internal::ChangeClaims -> internal::ClaimOutcomes;
    internal::PeerMessage -> internal::Nothing;
    internal::TransferPart -> internal::TransferOutcome;
    internal::HoldTransfers -> internal::Nothing;
    internal::EnsureQueue -> internal::Nothing;
    internal::ChangeMoveTask -> internal::MoveProgress;
    internal::FindQueue -> internal::Generation;
    internal::CreatePart -> internal::Nothing;
    internal::RetirePart -> internal::Floor;
    internal::DeletePart -> internal::Nothing;
    internal::GrowPart -> internal::SplitState;
    internal::FindKey -> internal::KeyPlace;
    internal::ShipmentPart -> internal::ShipmentReceipt;
}

impl Call for PushBatch {
    const KIND: &str = "PushRequest";
    type Response = pb::PushResponse;
}

macro_rules! admin_calls {
    ($($module:ident::$Service:ident {
        $($method:ident $name:literal ($Request:ident) -> $Response:ident $queue:tt [$($items:ident: $Item:ident)?];)*
    })*) => {$($(
        calls! { pb::$Request -> pb::$Response; }

        $(#[doc = concat!("Lists `", stringify!($items), "`.")]
        impl Paged for pb::$Request {
            fn page_token(&mut self) -> &mut String {
                &mut self.page_token
            }

            fn next_page_token(response: &mut Self::Response) -> &mut String {
                &mut response.next_page_token
            }
        })?
    )*)*};
}

with_admin_calls!(admin_calls);
