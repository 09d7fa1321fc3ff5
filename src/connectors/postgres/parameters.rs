//! Connection parameters as libpq takes them: a URL or `name=value` pairs, the `PG*` variables, and
//! the password file. `tokio-postgres` reads neither variables nor files, and rejects `verify-full`.
//!
//! No error repeats a part of the connection string, because a mistyped password may be anywhere in it.

use std::{
    collections::BTreeMap,
    fs,
    net::IpAddr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use keylane_core::limits::SETTINGS_FILE_BYTES;
use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tracing::warn;

use super::Error;
use crate::text_file;

/// Each parameter, its variable and its default.
const KNOWN: [(&str, Option<&str>, Option<&str>); 22] = [
    ("host", Some("PGHOST"), None),
    ("hostaddr", Some("PGHOSTADDR"), None),
    ("port", Some("PGPORT"), Some("5432")),
    ("dbname", Some("PGDATABASE"), None),
    ("user", Some("PGUSER"), None),
    ("password", Some("PGPASSWORD"), None),
    ("passfile", Some("PGPASSFILE"), None),
    ("options", Some("PGOPTIONS"), None),
    ("application_name", Some("PGAPPNAME"), Some("keylane")),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT"), Some("10")),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS"), Some("read-write")),
    ("channel_binding", Some("PGCHANNELBINDING"), None),
    ("sslmode", Some("PGSSLMODE"), None),
    ("sslnegotiation", Some("PGSSLNEGOTIATION"), None),
    ("sslrootcert", Some("PGSSLROOTCERT"), None),
    ("sslcert", Some("PGSSLCERT"), None),
    ("sslkey", Some("PGSSLKEY"), None),
    ("keepalives", None, None),
    ("keepalives_idle", None, Some("10")),
    ("keepalives_interval", None, Some("5")),
    ("keepalives_count", None, Some("3")),
    ("tcp_user_timeout", None, Some("25000")),
];
/// Variables that are not supported. To ignore one would lead to another database, or skip a check.
const UNSUPPORTED: [&str; 5] =
    ["PGSERVICE", "PGSSLCRL", "PGSSLCRLDIR", "PGREQUIREAUTH", "PGREQUIREPEER"];
/// The parameters that this connector applies itself.
const OWN: [&str; 6] = ["password", "passfile", "sslmode", "sslrootcert", "sslcert", "sslkey"];

#[derive(Clone)]
pub(super) struct Parameters {
    values: BTreeMap<String, String>,
    home: Option<PathBuf>,
}

impl Parameters {
    pub fn new(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, Error> {
        let url = text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://"));
        let pairs = url.map_or_else(|| parse_pairs(text), parse_url).ok_or_else(|| {
            invalid("is malformed: write postgres://USER@HOST:PORT/NAME, with percent-encoding")
        })?;
        let mut values: BTreeMap<_, _> = pairs.into_iter().filter(|it| !it.1.is_empty()).collect();
        if !values.keys().all(|name| KNOWN.iter().any(|known| known.0 == name)) {
            let names = KNOWN.map(|known| known.0).join(", ");
            return Err(invalid(&format!("has an unknown parameter: use only {names}")));
        }
        let is_set = |name: &&str| variable(name).is_some_and(|value| !value.is_empty());
        if let Some(name) = UNSUPPORTED.into_iter().find(is_set) {
            return Err(Error::Setting(format!(
                "{name} is not supported: unset it, and describe the connection in --database"
            )));
        }
        for (name, from, default) in KNOWN {
            let found = from.and_then(&variable).filter(|value| !value.is_empty());
            if let Some(value) = found.or(default.map(Into::into)) {
                values.entry(name.into()).or_insert(value);
            }
        }
        // The host chooses the line of the password file, and is the name in the certificate.
        let host = values.get("hostaddr").map_or("localhost", String::as_str).to_owned();
        values.entry("host".into()).or_insert(host);
        if let Some(user) = variable("USER") {
            values.entry("user".into()).or_insert(user);
        }
        let parameters = Self { values, home: variable("HOME").map(Into::into) };
        parameters.servers()?.iter().try_for_each(|server| server.config().map(drop))?;
        Ok(parameters)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// The file that a parameter names, or else libpq's default in the home directory if it exists.
    pub fn file(&self, name: &str, default: &str) -> Option<PathBuf> {
        let default = || Some(self.home.as_ref()?.join(default)).filter(|path| path.exists());
        self.get(name).map(Into::into).or_else(default)
    }

    /// The parameters of each server in the list of hosts.
    pub fn servers(&self) -> Result<Vec<Self>, Error> {
        let count = self.get("host").unwrap_or_default().split(',').count();
        let mut servers = vec![self.clone(); count];
        for name in ["host", "hostaddr", "port"] {
            let Some(list) = self.get(name) else { continue };
            if ![1, count].contains(&list.split(',').count()) {
                return Err(invalid(&format!("needs one {name} for each host")));
            }
            for (server, value) in servers.iter_mut().zip(list.split(',').cycle()) {
                let value = if name == "port" && value.is_empty() { "5432" } else { value };
                server.values.insert(name.into(), value.into());
            }
        }
        Ok(servers)
    }

    pub fn is_unix_socket(&self) -> bool {
        self.get("hostaddr").is_none() && self.get("host").is_some_and(|it| it.starts_with('/'))
    }

    /// Whether traffic to this server stays on the machine.
    pub fn is_local(&self) -> bool {
        let host = self.get("hostaddr").or(self.get("host")).unwrap_or_default();
        let is_loopback = host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        is_loopback || host == "localhost" || self.is_unix_socket()
    }

    /// Everything but the password and TLS.
    pub fn config(&self) -> Result<Config, Error> {
        let passed = self.values.iter().filter(|(name, _)| !OWN.contains(&name.as_str()));
        let passed = passed.map(|(name, value)| match (name.as_str(), value.as_str()) {
            // `tokio-postgres` has other words for these.
            ("keepalives_count", count) => ("keepalives_retries", count),
            (name @ "target_session_attrs", "primary") => (name, "read-write"),
            other => other,
        });
        let quote = |value: &str| value.replace('\\', r"\\").replace('\'', r"\'");
        let text: String = passed.map(|(name, it)| format!("{name}='{}' ", quote(it))).collect();
        text.parse().map_err(|error: tokio_postgres::Error| {
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            invalid(&format!("or a PG* variable is wrong: {}", cause.unwrap_or_default()))
        })
    }

    /// The password for one server. `file` holds only a password, and overrides the other places.
    pub fn password(&self, file: Option<&Path>) -> Result<Option<String>, Error> {
        let read = |path: &Path| {
            text_file::read(path, SETTINGS_FILE_BYTES)
                .map_err(|error| Error::Setting(format!("cannot read {path:?}: {error}")))
        };
        if let Some(path) = file {
            return Ok(Some(read(path)?.trim_end_matches(['\r', '\n']).into()));
        }
        if let Some(password) = self.get("password") {
            return Ok(Some(password.into()));
        }
        let Some(path) = self.file("passfile", ".pgpass") else { return Ok(None) };
        if fs::metadata(&path).is_ok_and(|file| file.permissions().mode() & 0o077 != 0) {
            warn!("{path:?} is ignored, because other users can read it: run chmod 600 on it");
            return Ok(None);
        }
        Ok(read(&path)?.lines().find_map(|line| self.password_in(line)))
    }

    /// Matches a line of the form `host:port:database:user:password`.
    fn password_in(&self, line: &str) -> Option<String> {
        let (mut fields, mut characters) = (vec![String::new()], line.chars());
        while let Some(character) = characters.next() {
            match character {
                ':' => fields.push(String::new()),
                '\\' => fields.last_mut()?.push(characters.next().unwrap_or('\\')),
                other => fields.last_mut()?.push(other),
            }
        }
        let (host, user) = (self.get("host"), self.get("user"));
        let wanted = [host, self.get("port"), self.get("dbname").or(user), user];
        if self.is_unix_socket() && fields[0] == "localhost" {
            fields[0] = host?.into();
        }
        let matches = |(field, wanted): (&String, _)| field == "*" || wanted == Some(&**field);
        fields.get(4).filter(|_| fields.iter().zip(wanted).all(matches)).cloned()
    }
}

fn invalid(problem: &str) -> Error {
    Error::Setting(format!("--database {problem}"))
}

/// Parses what follows the scheme: `user:password@host:port,host:port/name?name=value`.
fn parse_url(url: &str) -> Option<Vec<(String, String)>> {
    let (url, query) = url.split_once('?').unwrap_or((url, ""));
    let (login, url) = url.rsplit_once('@').unwrap_or(("", url));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (servers, dbname) = url.split_once('/').unwrap_or((url, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers.split(',').map(host_and_port).unzip();
    let hosts = hosts.join(",");
    let ports = if ports.concat().is_empty() { String::new() } else { ports.join(",") };
    let parts = [
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", dbname),
    ];
    let query = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('='));
    let decode = |text| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
    let pairs = parts.into_iter().map(Some).chain(query);
    pairs.map(|pair| Some((decode(pair?.0)?, decode(pair?.1)?))).collect()
}

fn host_and_port(server: &str) -> (&str, &str) {
    match server.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((address, port)) => (address, port.trim_start_matches(':')),
        None => server.split_once(':').unwrap_or((server, "")),
    }
}

/// Parses `name=value name='a value'`.
fn parse_pairs(mut text: &str) -> Option<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !text.trim().is_empty() {
        let (name, rest) = text.split_once('=')?;
        let quoted = rest.trim_start().strip_prefix('\'');
        let (mut value, mut characters) =
            (String::new(), quoted.unwrap_or(rest.trim_start()).chars());
        loop {
            match (characters.next(), quoted) {
                (Some('\\'), _) => value.push(characters.next()?),
                (Some('\''), Some(_)) | (None, None) => break,
                (Some(space), None) if space.is_whitespace() => break,
                (other, _) => value.push(other?),
            }
        }
        pairs.push((name.trim().into(), value));
        text = characters.as_str();
    }
    Some(pairs)
}

#[cfg(test)]
mod tests {
    use tokio_postgres::config::TargetSessionAttrs;

    use super::*;

    fn parse(text: &str) -> Parameters {
        Parameters::new(text, |_| None).unwrap()
    }

    #[test]
    fn a_url_and_pairs_say_the_same() {
        let url = parse("postgres://ann:p%40ss%20it's@[::1]:6432,db/shop?sslmode=verify-ca");
        let pairs = r"user=ann password = 'p@ss it\'s' host=::1,db port=6432, dbname=shop";
        assert_eq!(url.values, parse(&format!("{pairs} sslmode=verify-ca")).values);
        let servers = url.servers().unwrap();
        let places: Vec<_> = servers.iter().map(|it| (it.get("port"), it.is_local())).collect();
        assert_eq!(places, [(Some("6432"), true), (Some("5432"), false)]);
    }

    #[test]
    fn variables_fill_in_only_what_the_url_leaves_out() {
        let variable = |name: &str| ["PGUSER", "PGDATABASE"].contains(&name).then(|| "env".into());
        let parameters = Parameters::new("postgres://db/shop", variable).unwrap();
        assert_eq!([parameters.get("user"), parameters.get("dbname")], [Some("env"), Some("shop")]);
    }

    #[test]
    fn an_address_without_a_host_does_not_get_the_password_of_localhost() {
        let servers = parse("hostaddr=192.0.2.1,192.0.2.2 user=ann").servers().unwrap();
        assert_eq!(servers[1].password_in("localhost:*:*:*:local"), None);
        assert_eq!(servers[1].password_in("192.0.2.2:*:*:*:own").as_deref(), Some("own"));
    }

    #[test]
    fn libpqs_words_are_understood_and_its_variables_are_not_ignored() {
        let config = parse("keepalives_count=7 target_session_attrs=primary").config().unwrap();
        assert_eq!(config.get_keepalives_retries(), Some(7));
        assert_eq!(config.get_target_session_attrs(), TargetSessionAttrs::ReadWrite);
        let service = |name: &str| (name == "PGSERVICE").then(|| "shop".into());
        let error = Parameters::new("postgres://", service).err().unwrap().to_string();
        assert!(error.contains("PGSERVICE"), "{error}");
    }

    #[test]
    fn errors_never_repeat_the_password() {
        let urls = ["postgres://a:hunter?hunter@db", "postgres://a:hunter?hunter=@db", "hunter"];
        for text in urls.into_iter().chain(["postgres://a:hunter", "password='hunter"]) {
            let error = Parameters::new(text, |_| None).err().expect(text).to_string();
            assert!(!error.contains("hunter"), "{error}");
        }
    }

    #[test]
    fn a_line_of_the_password_file_must_match_in_every_field() {
        let server = parse("postgres://ann@db/shop");
        assert_eq!(server.password_in(r"db:5432:*:ann:a\:b\\").as_deref(), Some(r"a:b\"));
        for line in ["other:*:*:*:x", "*:1:*:*:x", "*:*:other:*:x", "*:*:*:bob:x", "*:*:*:*", ""] {
            assert_eq!(server.password_in(line), None, "{line}");
        }
    }
}
