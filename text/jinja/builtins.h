#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

// What Python and Jinja do with values. All of these throw Error.
namespace cohort::jinja {

// operators.cc

bool Equal(Heap& heap, Value left, Value right);
bool Less(Heap& heap, Value left, Value right);
// `symbol` is an arithmetic operator, ~, a comparison, "in" or "not in".
Value ApplyOperator(Heap& heap, std::string_view symbol, Value left, Value right);
// A string's characters, a mapping's keys, or nothing for an undefined value.
const std::vector<Value>& Iterate(Heap& heap, Value value);
// Null if there is no such key.
const Value* FindEntry(Heap& heap, const Entries& entries, Value key);
void SetEntry(Heap& heap, Entries& entries, Value key, Value value);
// object.name and object[key]. Each falls back on the other.
Value GetAttribute(Heap& heap, Value object, std::string_view name);
Value GetItem(Heap& heap, Value object, Value key);
Value Slice(Heap& heap, Value object, Value start, Value stop, Value step);

// printing.cc

// Python's str.
std::string_view ToText(Heap& heap, Value value);
// Python's json.dumps, with the arguments of transformers' tojson.
Value ToJson(Heap& heap, Value value, const Arguments& arguments);

// methods.cc

bool IsPythonSpace(char32_t character);
bool HasMethod(Value object, std::string_view name);
Value CallMethod(Heap& heap, Value object, std::string_view name, const Arguments& arguments);
bool IsGlobalFunction(std::string_view name);
Value CallGlobalFunction(Heap& heap, std::string_view name, const Arguments& arguments);

// filters.cc

Value ApplyFilter(Heap& heap, std::string_view name, Value subject, const Arguments& arguments);
bool ApplyTest(Heap& heap, std::string_view name, Value subject, const Arguments& arguments);

}  // namespace cohort::jinja
