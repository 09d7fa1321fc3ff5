//! AWS Signature Version 4, in the `Authorization` header or in a presigned URL.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use http::request::Parts;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::hmac;

use super::{
    Code, Error, Result, TARGET,
    digest::sha256,
    protocol::{parameters, quote},
};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
/// How far a client's clock may be from the server's.
const CLOCK_SKEW: Duration = Duration::from_secs(15 * 60);
const LONGEST_PRESIGNED: Duration = Duration::from_secs(7 * 24 * 3600);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// A request's claim to come from the owner of a key. [`Signature::verify`] tests it.
#[derive(Debug)]
pub struct Signature {
    pub key_id: String,
    pub region: String,
    /// `DATE/REGION/sqs/aws4_request`
    scope: String,
    /// `20150830T123600Z`
    time: String,
    lifetime: Duration,
    /// The names of the signed headers, with semicolons between them.
    headers: String,
    /// In hexadecimal.
    mac: String,
}

impl Signature {
    pub fn read(head: &Parts) -> Result<Self> {
        let mut fields = fields(head)?;
        let lifetime = match fields.remove("Expires").map(|it| it.parse().map(Duration::from_secs))
        {
            None => CLOCK_SKEW,
            Some(Ok(lifetime)) if lifetime <= LONGEST_PRESIGNED => lifetime,
            Some(_) => return Err(incomplete("an X-Amz-Expires of at most 7 days, in seconds")),
        };
        let mut field = |name| fields.remove(name).ok_or_else(|| incomplete(&format!("a {name}")));
        if field("Algorithm")? != ALGORITHM {
            return Err(incomplete(&format!("the algorithm {ALGORITHM}")));
        }
        let (credential, time) = (field("Credential")?, field("Date")?);
        let (key_id, scope) = credential.split_once('/').unwrap_or_default();
        let region = match Vec::from_iter(scope.splitn(5, '/'))[..] {
            [date, region, "sqs", "aws4_request"] if time.get(..8) == Some(date) => region,
            _ => {
                return Err(incomplete(
                    "a Credential of the form KEY/DATE/REGION/sqs/aws4_request",
                ));
            }
        };
        Ok(Self {
            key_id: key_id.into(),
            region: region.into(),
            scope: scope.into(),
            headers: field("SignedHeaders")?,
            mac: field("Signature")?,
            time,
            lifetime,
        })
    }

    /// Checks that the request was signed with `secret`, not long before `now`. `host` is where it was sent.
    pub fn verify(
        &self,
        secret: &str,
        (head, host, body): (&Parts, &str, &[u8]),
        now: SystemTime,
    ) -> Result<()> {
        // An unsigned X-Amz-Target would let anyone who sees the request change its action.
        let is_signed = |name| self.headers.split(';').any(|signed| signed == name);
        if !is_signed("host") || (head.headers.contains_key(TARGET) && !is_signed(TARGET)) {
            return Err(incomplete("host and x-amz-target among its SignedHeaders"));
        }
        let request = sha256(&self.canonical_request(head, host, body)?);
        let signed = format!("{ALGORITHM}\n{}\n{}\n{request}", self.time, self.scope);
        let key = |bytes: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, bytes);
        let first = key(format!("AWS4{secret}").as_bytes());
        let last = (self.scope.split('/'))
            .fold(first, |outer, part| key(hmac::sign(&outer, part.as_bytes()).as_ref()));
        let mac = hex::decode(&self.mac).unwrap_or_default();
        hmac::verify(&last, signed.as_bytes(), &mac).map_err(|_| {
            Code::SignatureDoesNotMatch.because(
                "the request's signature is wrong: check AWS_SECRET_ACCESS_KEY, and that no proxy \
                 changes the Host header",
            )
        })?;
        self.check_time(now)
    }

    fn check_time(&self, now: SystemTime) -> Result<()> {
        let signed =
            read_time(&self.time).ok_or_else(|| incomplete("a Date like 20150830T123600Z"))?;
        if signed <= now + CLOCK_SKEW && now <= signed + self.lifetime {
            return Ok(());
        }
        // On this code, an SDK signs again with the time from the response's `Date` header.
        Err(Code::SignatureDoesNotMatch.because(format!(
            "Signature expired or not yet current: the request was signed at {}, and the server's \
             time is {}: sign it again, or set the clocks",
            quote(&self.time),
            humantime::format_rfc3339_seconds(now)
        )))
    }

    fn canonical_request(&self, head: &Parts, host: &str, body: &[u8]) -> Result<Vec<u8>> {
        let escape = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
        let path = Vec::from_iter(head.uri.path().split('/').map(escape)).join("/");
        let mut query = url_parameters(head)?;
        query.retain(|(name, _)| name != "X-Amz-Signature");
        let mut query = Vec::from_iter(query.iter().map(|(name, it)| [escape(name), escape(it)]));
        query.sort();
        let query = Vec::from_iter(query.iter().map(|pair| pair.join("="))).join("&");

        // In strict order, so that no header is copied twice.
        if !self.headers.split(';').is_sorted_by(|a, b| a < b && !a.contains(char::is_uppercase)) {
            return Err(incomplete("SignedHeaders that are sorted and in lower case"));
        }
        let mut request = format!("{}\n{path}\n{query}\n", head.method).into_bytes();
        for name in self.headers.split(';') {
            let values = head.headers.get_all(name).iter().map(|value| {
                let words = value.as_bytes().split(u8::is_ascii_whitespace);
                Vec::from_iter(words.filter(|word| !word.is_empty())).join(&b' ')
            });
            // HTTP/2 has the host in the URL.
            let value =
                if name == "host" { host.into() } else { Vec::from_iter(values).join(&b',') };
            request.extend([name.as_bytes(), b":", &value, b"\n"].concat());
        }
        request.extend(format!("\n{}\n{}", self.headers, sha256(body)).bytes());
        Ok(request)
    }
}

/// The signature's fields, by the names that a presigned URL has after `X-Amz-`.
fn fields(head: &Parts) -> Result<BTreeMap<String, String>> {
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    if let Some((ALGORITHM, rest)) = header("authorization").and_then(|it| it.split_once(' ')) {
        let given = rest.split(',').filter_map(|field| field.trim().split_once('='));
        // Nothing signs this header, so it must not be able to extend the signature's life.
        let given = given.filter(|(name, _)| !matches!(*name, "Expires" | "Date"));
        let fields = given.chain([("Algorithm", ALGORITHM)]);
        let fields = fields.chain(header("x-amz-date").map(|time| ("Date", time)));
        return Ok(fields.map(|(name, value)| (name.to_owned(), value.to_owned())).collect());
    }
    let fields = url_parameters(head)?.into_iter();
    let fields =
        fields.filter_map(|(name, it)| Some((name.strip_prefix("X-Amz-")?.to_owned(), it)));
    Some(BTreeMap::from_iter(fields)).filter(|fields| !fields.is_empty()).ok_or_else(|| {
        Code::MissingAuthenticationToken.because(
            "this server needs requests signed with Signature Version 4: create a key with \
             `keylane token create NAME --sqs`",
        )
    })
}

fn url_parameters(head: &Parts) -> Result<Vec<(String, String)>> {
    parameters(head.uri.query().unwrap_or_default().as_bytes()).collect()
}

fn read_time(time: &str) -> Option<SystemTime> {
    let parts = [time.get(..4)?, "-", time.get(4..6)?, "-", time.get(6..11)?];
    let rest = [":", time.get(11..13)?, ":", time.get(13..)?];
    humantime::parse_rfc3339(&(parts.concat() + &rest.concat())).ok()
}

fn incomplete(needs: &str) -> Error {
    Code::IncompleteSignature.because(format!("the request's signature needs {needs}"))
}

#[cfg(test)]
mod tests;
