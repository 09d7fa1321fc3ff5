use super::*;

/// Creates an SQS key. Returns it, with the text of its file and the tokens that a server reads from that.
fn sqs_key() -> (SqsCredentials, String, Arc<Tokens>) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("tokens.toml");
    let grant = Grant { name: "shop".into(), push: vec!["*".into()], ..Grant::default() };
    let credentials = create_sqs_credentials(&path, grant).unwrap();
    let text = std::fs::read_to_string(&path).unwrap();
    (credentials, text, crate::server::watched::Watched::load(vec![path]).unwrap().get())
}

#[test]
fn the_server_computes_an_sqs_secret_from_its_key_id() {
    let (credentials, _, tokens) = sqs_key();
    let key = tokens.find_sqs_key(&credentials.access_key_id).unwrap();
    assert_eq!(key.secret, credentials.secret_access_key);
    let bearer = key.authorization().replace("Bearer ", "");
    assert_eq!(tokens.find(bearer.as_bytes()).unwrap().grant.name, "shop");
}

#[test]
fn neither_the_file_nor_half_of_an_sqs_key_is_a_credential() {
    let (SqsCredentials { access_key_id, secret_access_key }, text, tokens) = sqs_key();
    assert!(!text.contains(&access_key_id[2..]) && !text.contains(&secret_access_key));

    let Grant { sqs_key_sha256, sqs_seed, .. } = File::parse(&text).unwrap().token.remove(0);
    assert!(tokens.find_sqs_key(&sqs_key_sha256).is_none());
    assert!(tokens.find_sqs_key(&sqs_seed).is_none());
    let parts = [&sqs_key_sha256, &sqs_seed, &access_key_id, "", "sqs"];
    for first in parts {
        assert!(tokens.find(first.as_bytes()).is_none());
        for second in parts {
            assert!(tokens.find(format!("{first}:{second}").as_bytes()).is_none());
        }
    }
    assert!(tokens.find(secret_access_key.as_bytes()).is_none());
}

#[test]
fn an_sqs_key_without_its_seed_is_refused() {
    let (_, text, _) = sqs_key();
    let lines = Vec::from_iter(text.lines().filter(|line| !line.starts_with("sqs_seed")));
    assert!(File::parse(&lines.join("\n")).is_err_and(|error| error.contains("sqs_seed")));
}
