#include "runtime/rpc/certificate.h"

#include <openssl/pem.h>
#include <openssl/x509.h>

#include <memory>

#include "runtime/base/status.h"

namespace cohort {
namespace {

std::string Drain(BIO* memory) {
  std::string text(BIO_ctrl_pending(memory), '\0');
  BIO_read(memory, text.data(), static_cast<int>(text.size()));
  return text;
}

}  // namespace

absl::StatusOr<Certificate> MakeCertificate() {
  constexpr long kDay = 24L * 3600;
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  const std::unique_ptr<X509, decltype(&X509_free)> owner(X509_new(), X509_free);
  const std::unique_ptr<BIO, decltype(&BIO_free)> memory(BIO_new(BIO_s_mem()), BIO_free);
  if (!key || !owner || !memory) return Fault("OpenSSL cannot make a key");
  X509* const x509 = owner.get();
  X509_NAME* const name = X509_get_subject_name(x509);
  X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC,
                             reinterpret_cast<const unsigned char*>(kOwnServerName), -1, -1, 0);
  X509_set_issuer_name(x509, name);
  X509_set_pubkey(x509, key.get());
  // A client's clock may be wrong, and the key lives only as long as its server.
  X509_gmtime_adj(X509_getm_notBefore(x509), -3650 * kDay);
  X509_gmtime_adj(X509_getm_notAfter(x509), 3650 * kDay);
  if (X509_sign(x509, key.get(), EVP_sha256()) == 0) return Fault("OpenSSL cannot sign");

  Certificate made;
  PEM_write_bio_X509(memory.get(), x509);
  made.certificate = Drain(memory.get());
  PEM_write_bio_PrivateKey(memory.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  made.key = Drain(memory.get());
  return made;
}

}  // namespace cohort
