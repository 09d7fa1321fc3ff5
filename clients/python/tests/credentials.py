"""Certificates and access tokens for test servers."""

import datetime
import hashlib
from ipaddress import IPv4Address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def certificate(name, issuer=None):
    """A certificate for `name` and 127.0.0.1, and its key. An authority has no issuer."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    subject, day = x509.Name.from_rfc4514_string(f"CN={name}"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(
        issuer[0].subject if issuer else subject,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        now - day,
        now + day,
    )
    builder = builder.add_extension(x509.BasicConstraints(not issuer, None), critical=True)
    names = [x509.DNSName(name), x509.IPAddress(IPv4Address("127.0.0.1"))]
    builder = builder.add_extension(x509.SubjectAlternativeName(names), False)
    return builder.sign(issuer[1] if issuer else key, hashes.SHA256()), key


def pem(pair):
    encoding, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key = pair[1].private_bytes(encoding, form, serialization.NoEncryption())
    return pair[0].public_bytes(encoding), key


def token_entry(token, right):
    """An entry of a tokens file that gives `token` one right on every queue."""
    digest = hashlib.sha256(token.encode()).hexdigest()
    return f'[[token]]\nname="{token}"\nsha256="{digest}"\n{right}=["*"]\n'
