"""A private CA and a serving certificate, as pure functions of the time."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from msgspec import Struct

_CA_LIFETIME = timedelta(days=3650)
_CLOCK_SKEW = timedelta(hours=1)
"""How far a certificate is backdated, for an API server whose clock is behind."""
_UNUSABLE = (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.ExtensionNotFound)

_Key = ec.EllipticCurvePrivateKey


class Material(Struct, frozen=True):
    """All in PEM; empty where missing."""

    certificate: bytes = b""
    key: bytes = b""
    ca: bytes = b""
    ca_key: bytes = b""


def renewed(old: Material, hosts: Sequence[str], now: datetime, lifetime: timedelta) -> Material:
    """`old`, with whatever is missing, damaged or in the last third of its life replaced.

    A renewed CA keeps its key and name, so old and new vouch for the same certificates. Replicas
    and CA bundles may therefore catch up in any order.
    """
    ca_key = _read_key(old.ca_key) or ec.generate_private_key(ec.SECP256R1())
    ca = _usable(old.ca, ca_key, now)
    if ca is None:
        ca = _make_ca(ca_key, now)
    key = _read_key(old.key)
    leaf = _usable(old.certificate, key, now) if key else None
    if key is None or leaf is None or not _serves(leaf, ca, hosts, lifetime):
        key = ec.generate_private_key(ec.SECP256R1())
        leaf = _make_leaf(key, ca, ca_key, hosts, now, lifetime)
    return Material(as_pem(leaf), _key_as_pem(key), as_pem(ca), _key_as_pem(ca_key))


def read_certificates(pem: bytes) -> list[x509.Certificate]:
    """Empty if unreadable."""
    try:
        return x509.load_pem_x509_certificates(pem)
    except ValueError:
        return []


def as_pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)


def _key_as_pem(key: _Key) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _read_key(pem: bytes) -> _Key | None:
    try:
        key = serialization.load_pem_private_key(pem, None)
    except _UNUSABLE:
        return None
    return key if isinstance(key, _Key) else None


def _life(certificate: x509.Certificate) -> timedelta:
    return certificate.not_valid_after_utc - certificate.not_valid_before_utc - _CLOCK_SKEW


def _usable(pem: bytes, key: _Key, now: datetime) -> x509.Certificate | None:
    for certificate in read_certificates(pem)[:1]:
        due = certificate.not_valid_after_utc - _life(certificate) / 3
        if certificate.public_key() == key.public_key() and (
            certificate.not_valid_before_utc <= now < due
        ):
            return certificate
    return None


def _serves(
    leaf: x509.Certificate, ca: x509.Certificate, hosts: Sequence[str], lifetime: timedelta
) -> bool:
    try:
        leaf.verify_directly_issued_by(ca)
        named = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except _UNUSABLE:
        return False
    # Only a longer life is replaced, so replicas that disagree during a rollout do not take turns.
    return set(hosts) <= set(named.get_values_for_type(x509.DNSName)) and _life(leaf) <= lifetime


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _begin(key: _Key, name: str, now: datetime, lifetime: timedelta) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(_name(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + lifetime)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    )


def _make_ca(key: _Key, now: datetime) -> x509.Certificate:
    signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        _begin(key, "gpuctl-ca", now, _CA_LIFETIME)
        .issuer_name(_name("gpuctl-ca"))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
        .add_extension(signs_certificates, True)
        .sign(key, hashes.SHA256())
    )


def _make_leaf(
    key: _Key,
    ca: x509.Certificate,
    ca_key: _Key,
    hosts: Sequence[str],
    now: datetime,
    lifetime: timedelta,
) -> x509.Certificate:
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    return (
        _begin(key, "gpuctl", now, lifetime)
        .issuer_name(ca.subject)
        .add_extension(issuer, False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(h) for h in hosts]), False)
        .sign(ca_key, hashes.SHA256())
    )
