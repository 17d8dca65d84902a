"""The server's certificate: the operator's own, or one signed by the cluster's authority."""

import datetime
import ipaddress
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import Final, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from instance_manager.common.errors import InvalidInput
from instance_manager.common.files import read_small_file
from instance_manager.controller.cluster import Cluster
from instance_manager.server.config.schema import TlsFiles
from instance_manager.v1 import cluster_pb2

_LIFETIME: Final = datetime.timedelta(days=20 * 365)
_CLOCK_SKEW: Final = datetime.timedelta(days=1)
_PEM: Final = serialization.Encoding.PEM


class Identity(NamedTuple):
    """A server's TLS key and certificate, with the authority that clients should trust."""

    certificate: bytes
    key: bytes
    ca: bytes


def read_identity(files: TlsFiles, folder: Path) -> Identity:
    """Read the operator's files, whatever they hold. Relative paths start at `folder`."""
    paths = (files.certificate, files.key, files.ca)
    try:
        return Identity(*(read_small_file(folder / p.expanduser()) if p else b"" for p in paths))
    except OSError as error:
        raise InvalidInput(
            f"cannot read {error.filename}: {error.strerror}; correct `tls` in the config file"
        ) from None


def context_from_files(files: TlsFiles, folder: Path) -> ssl.SSLContext:
    """Raises InvalidInput for a bad pair, which gRPC would report only as a failure to listen."""
    certificate, key = (folder / path.expanduser() for path in (files.certificate, files.key))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError:
        raise InvalidInput(
            f"{certificate} and {key} are not a PEM certificate and its unencrypted key; "
            "correct `tls` in the config file"
        ) from None
    return context


def identity_from_cluster(cluster: Cluster, hosts: Iterable[str]) -> Identity:
    """A fresh certificate for these names and IP addresses."""
    authority = cluster.amend(_add_authority)
    ca_key = serialization.load_pem_private_key(authority.ca_key, None)
    assert isinstance(ca_key, ec.EllipticCurvePrivateKey)
    issuer = x509.load_pem_x509_certificate(authority.ca_certificate).subject
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _draft(_name("gim server"), issuer, key, ca_key)
        .add_extension(x509.SubjectAlternativeName(map(_host, sorted(set(hosts)))), False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .sign(ca_key, hashes.SHA256())
    )
    return Identity(certificate.public_bytes(_PEM), _pem(key), authority.ca_certificate)


def _add_authority(record: cluster_pb2.Cluster) -> None:
    """Give the cluster a certificate authority, unless it has one."""
    if record.ca_key:
        return
    key, name = ec.generate_private_key(ec.SECP256R1()), _name(f"gim cluster {record.id}")
    signs_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    certificate = (
        _draft(name, name, key, key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
        .add_extension(signs_only, True)
        .sign(key, hashes.SHA256())
    )
    record.ca_key, record.ca_certificate = _pem(key), certificate.public_bytes(_PEM)


def _draft(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    issuer_key: ec.EllipticCurvePrivateKey,
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(signer, False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
