#include "rewards/builtins/number.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace cohort {
namespace {

size_t CountDigits(absl::string_view text) {
  return std::find_if_not(text.begin(), text.end(), absl::ascii_isdigit) - text.begin();
}

// Moves `count` digits from the front of `text` to the end of `digits`.
void TakeDigits(size_t count, absl::string_view& text, std::string& digits) {
  digits.append(text.data(), count);
  text.remove_prefix(count);
}

int ConsumeExponent(absl::string_view& text) {
  absl::string_view rest = text;
  if (!absl::ConsumePrefix(&rest, "e") && !absl::ConsumePrefix(&rest, "E")) return 0;
  const bool negative = absl::ConsumePrefix(&rest, "-");
  if (!negative) absl::ConsumePrefix(&rest, "+");
  const size_t count = CountDigits(rest);
  int exponent = 0;
  if (count > 3 || !absl::SimpleAtoi(rest.substr(0, count), &exponent)) return 0;
  text = rest.substr(count);
  return negative ? -exponent : exponent;
}

// Fails past 64 bits. `zeros` are appended to the product.
std::optional<uint64_t> Multiply(const std::string& a, const std::string& b, int zeros = 0) {
  uint64_t x = 0, y = 0, product = 0;
  if (!absl::SimpleAtoi("0" + a, &x) || !absl::SimpleAtoi(b, &y)) return std::nullopt;
  if (__builtin_mul_overflow(x, y, &product)) return std::nullopt;
  for (; zeros > 0 && product != 0; --zeros) {
    if (__builtin_mul_overflow(product, 10, &product)) return std::nullopt;
  }
  return product;
}

}  // namespace

Number::Number(std::string numerator, std::string denominator, int exponent)
    : numerator_(std::move(numerator)), denominator_(std::move(denominator)), exponent_(exponent) {
  numerator_.erase(0, numerator_.find_first_not_of('0'));
  for (; numerator_.ends_with('0'); ++exponent_) numerator_.pop_back();
  for (; denominator_.ends_with('0'); --exponent_) denominator_.pop_back();
}

std::optional<Number> Number::ConsumeDecimal(absl::string_view& text) {
  std::string digits;
  TakeDigits(CountDigits(text), text, digits);
  if (!digits.empty() && digits.size() <= 3 && digits[0] != '0') {
    while (absl::StartsWith(text, ",") && CountDigits(text.substr(1)) == 3) {
      text.remove_prefix(1);
      TakeDigits(3, text, digits);
    }
  }
  const int places = absl::StartsWith(text, ".") ? CountDigits(text.substr(1)) : 0;
  if (places > 0) {
    text.remove_prefix(1);
    TakeDigits(places, text, digits);
  }
  if (digits.empty()) return std::nullopt;
  return Number(std::move(digits), "1", ConsumeExponent(text) - places);
}

std::optional<Number> Number::Consume(absl::string_view& text) {
  std::optional<Number> number = ConsumeDecimal(text);
  absl::string_view rest = text;
  if (!number || !absl::ConsumePrefix(&rest, "/")) return number;
  const std::optional<Number> divisor = ConsumeDecimal(rest);
  std::optional<Number> quotient = divisor ? number->Over(*divisor) : std::nullopt;
  if (!quotient) return number;
  text = rest;
  return quotient;
}

std::optional<Number> Number::Over(const Number& divisor) const {
  if (divisor.numerator_.empty()) return std::nullopt;
  const auto top = Multiply(numerator_, divisor.denominator_);
  const auto bottom = Multiply(denominator_, divisor.numerator_);
  if (!top || !bottom) return std::nullopt;
  Number quotient(absl::StrCat(*top), absl::StrCat(*bottom), exponent_ - divisor.exponent_);
  quotient.negative_ = negative_ != divisor.negative_;
  return quotient;
}

std::optional<Number> Number::Plus(const Number& other) const {
  const int exponent = std::min(exponent_, other.exponent_);
  const auto left = Multiply(numerator_, other.denominator_, exponent_ - exponent);
  const auto right = Multiply(other.numerator_, denominator_, other.exponent_ - exponent);
  const auto bottom = Multiply(denominator_, other.denominator_);
  if (negative_ || other.negative_ || !left || !right || !bottom || *left + *right < *left) {
    return std::nullopt;
  }
  return Number(absl::StrCat(*left + *right), absl::StrCat(*bottom), exponent);
}

Number Number::operator-() const {
  Number opposite = *this;
  opposite.negative_ = !negative_;
  return opposite;
}

bool Number::operator==(const Number& other) const {
  if (numerator_.empty() || other.numerator_.empty()) return numerator_ == other.numerator_;
  if (negative_ != other.negative_) return false;
  if (denominator_ == other.denominator_) {
    return numerator_ == other.numerator_ && exponent_ == other.exponent_;
  }
  const std::optional<Number> ratio = Over(other);
  return ratio && ratio->numerator_ == ratio->denominator_ && ratio->exponent_ == 0;
}

}  // namespace cohort
