#include "columnar/arrow_rows.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/float16.h>

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "data/readers/row_reader.h"
#include "runtime/base/json.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

template <typename Array>
const Array& As(const arrow::Array& array) {
  return static_cast<const Array&>(array);
}

// Converts one row's values. Once a limit is passed it allocates no more, and `status` says which.
class Converter {
 public:
  Json Convert(const arrow::Array& array, int64_t i, int depth) {
    if (depth > kMaxJsonDepth) {
      status_.Update(InputError("the row nests over ", kMaxJsonDepth, " levels deep"));
    }
    if (++values_ > kMaxRowValues) {
      status_.Update(InputError("the row has over ", WithCommas(kMaxRowValues), " values"));
    }
    if (!status_.ok() || array.IsNull(i)) return nullptr;
    // clang-format off
    switch (array.type_id()) {
      using enum arrow::Type::type;
      case BOOL:              return As<arrow::BooleanArray>(array).Value(i);
      case INT8:              return As<arrow::Int8Array>(array).Value(i);
      case INT16:             return As<arrow::Int16Array>(array).Value(i);
      case INT32:             return As<arrow::Int32Array>(array).Value(i);
      case INT64:             return As<arrow::Int64Array>(array).Value(i);
      case UINT8:             return As<arrow::UInt8Array>(array).Value(i);
      case UINT16:            return As<arrow::UInt16Array>(array).Value(i);
      case UINT32:            return As<arrow::UInt32Array>(array).Value(i);
      case UINT64:            return As<arrow::UInt64Array>(array).Value(i);
      case HALF_FLOAT:        return Half(As<arrow::HalfFloatArray>(array).Value(i));
      case FLOAT:             return Single(As<arrow::FloatArray>(array).Value(i));
      case DOUBLE:            return Real(As<arrow::DoubleArray>(array).Value(i));
      case STRING:            return Text(As<arrow::StringArray>(array).GetView(i));
      case LARGE_STRING:      return Text(As<arrow::LargeStringArray>(array).GetView(i));
      case STRING_VIEW:       return Text(As<arrow::StringViewArray>(array).GetView(i));
      case BINARY:            return Bytes(As<arrow::BinaryArray>(array).GetView(i));
      case LARGE_BINARY:      return Bytes(As<arrow::LargeBinaryArray>(array).GetView(i));
      case BINARY_VIEW:       return Bytes(As<arrow::BinaryViewArray>(array).GetView(i));
      case FIXED_SIZE_BINARY: return Bytes(As<arrow::FixedSizeBinaryArray>(array).GetView(i));
      case LIST:              return List(As<arrow::ListArray>(array), i, depth);
      case LARGE_LIST:        return List(As<arrow::LargeListArray>(array), i, depth);
      case FIXED_SIZE_LIST:   return List(As<arrow::FixedSizeListArray>(array), i, depth);
      case LIST_VIEW:         return List(As<arrow::ListViewArray>(array), i, depth);
      case LARGE_LIST_VIEW:   return List(As<arrow::LargeListViewArray>(array), i, depth);
      case MAP:               return Map(As<arrow::MapArray>(array), i, depth);
      case STRUCT:            return Struct(As<arrow::StructArray>(array), i, depth);
      case DICTIONARY:        return Entry(As<arrow::DictionaryArray>(array), i, depth);
      case EXTENSION:         return Extension(As<arrow::ExtensionArray>(array), i, depth);
      case TIMESTAMP:         return Timestamp(OrThrow(array.GetScalar(i))->ToString());
      default:                return OrThrow(array.GetScalar(i))->ToString();  // Dates, decimals.
    }
    // clang-format on
  }

  const absl::Status& status() const { return status_; }

 private:
  // As in a JSON file, where NaN marks a missing value.
  static Json Real(double value) {
    if (std::isinf(value)) return value > 0 ? "Infinity" : "-Infinity";
    return std::isnan(value) ? Json() : Json(value);
  }

  // The shortest decimal that rounds to the stored value, which is what was written: 0.1, and not
  // 0.10000000149.
  template <typename Round>
  static Json Shortest(double stored, Round round) {
    for (int digits = 1; digits < 9 && std::isfinite(stored); ++digits) {
      double written = 0;
      if (absl::SimpleAtod(absl::StrFormat("%.*g", digits, stored), &written) &&
          round(written) == stored) {
        return written;
      }
    }
    return Real(stored);
  }

  static Json Single(float value) {
    return Shortest(value, [](double written) { return static_cast<float>(written); });
  }

  static Json Half(uint16_t bits) {
    using arrow::util::Float16;
    return Shortest(Float16::FromBits(bits).ToDouble(),
                    [](double written) { return Float16::FromDouble(written).ToDouble(); });
  }

  // The datasets library stores the text 2023-10-14 as midnight of that day.
  static Json Timestamp(const std::string& text) {
    absl::string_view time = text;
    const bool utc = absl::ConsumeSuffix(&time, "Z");
    if (absl::StrContains(time, '.')) {
      time = time.substr(0, time.find_last_not_of('0') + 1);
      absl::ConsumeSuffix(&time, ".");
    }
    if (!utc) absl::ConsumeSuffix(&time, " 00:00:00");
    return absl::StrCat(time, utc ? "Z" : "");
  }

  bool Admit(std::string_view bytes) {
    status_.Update(CheckRowSize(bytes_ += std::ssize(bytes)));
    return status_.ok();
  }

  Json Text(std::string_view text) { return Admit(text) ? Json(text) : Json(); }

  Json Bytes(std::string_view bytes) {
    if (!Admit(bytes)) return nullptr;
    const auto* const first = reinterpret_cast<const uint8_t*>(bytes.data());
    return Json::binary(std::vector<uint8_t>(first, first + bytes.size()));
  }

  template <typename Array>
  Json List(const Array& array, int64_t i, int depth) {
    return Items(*array.values(), array.value_offset(i), array.value_length(i), depth);
  }

  Json Items(const arrow::Array& values, int64_t first, int64_t count, int depth) {
    Json list = Json::array();
    for (int64_t at = first; at < first + count && status_.ok(); ++at) {
      list.push_back(Convert(values, at, depth + 1));
    }
    return list;
  }

  Json Map(const arrow::MapArray& array, int64_t i, int depth) {
    if (array.value_length(i) > kMaxObjectKeys) {
      status_.Update(InputError("a map has over ", WithCommas(kMaxObjectKeys), " keys"));
    }
    Json object = Json::object();
    for (int64_t at = array.value_offset(i); at < array.value_offset(i + 1) && status_.ok(); ++at) {
      const Json key = Convert(*array.keys(), at, depth + 1);
      object[key.is_string() ? key.get<std::string>() : DumpJson(key)] =
          Convert(*array.items(), at, depth + 1);
    }
    return object;
  }

  Json Struct(const arrow::StructArray& array, int64_t i, int depth) {
    Json object = Json::object();
    for (int field = 0; field < array.num_fields(); ++field) {
      // A struct has every field that any of its rows has, so a null is only padding.
      Json value = Convert(*array.field(field), i, depth + 1);
      if (!value.is_null()) object[array.type()->field(field)->name()] = std::move(value);
    }
    return object;
  }

  Json Entry(const arrow::DictionaryArray& array, int64_t i, int depth) {
    return Convert(*array.dictionary(), array.GetValueIndex(i), depth);
  }

  Json Extension(const arrow::ExtensionArray& array, int64_t i, int depth) {
    Json value = Convert(*array.storage(), i, depth);
    if (array.extension_type()->extension_name() != "arrow.json" || !value.is_string())
      return value;
    absl::StatusOr<Json> parsed = ParsePythonJson(value.get_ref<const std::string&>());
    status_.Update(parsed.status());
    return std::move(parsed).value_or(Json());
  }

  int64_t bytes_ = 0;
  int64_t values_ = 0;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<Json> RowToJson(const arrow::RecordBatch& batch, int64_t row) {
  Converter converter;
  Json columns = Json::object();
  for (int column = 0; column < batch.num_columns(); ++column) {
    columns[batch.column_name(column)] = converter.Convert(*batch.column(column), row, 1);
  }
  RETURN_IF_ERROR(converter.status());
  return columns;
}

}  // namespace cohort
