#include "text/jinja/interpreter.h"

#include <algorithm>

#include "runtime/base/strings.h"
#include "text/jinja/builtins.h"

namespace cohort::jinja {
namespace {

struct Scope {
  const Scope* parent = nullptr;
  Entries variables;
};

// Templates have no `break` by default, so they leave a loop by a flag that makes its body do
// nothing. Gemma 4's does so in a loop over the messages, for each message. Returns the condition
// that guards this loop's body, if it is such a flag or its negation.
const Expression* GuardOf(const Statement& loop) {
  const Block& body = loop.blocks[0];
  if (body.size() != 1 || body[0].kind != Statement::kIf) return nullptr;
  if (body[0].blocks.size() > 1 && !body[0].blocks[0].empty()) return nullptr;
  const Expression& guard = body[0].expressions[0];
  const Expression& flag = guard.kind == Expression::kNot ? guard.operands[0] : guard;
  if (flag.kind != Expression::kAttribute || flag.operands[0].kind != Expression::kName)
    return nullptr;
  const std::string& owner = flag.operands[0].text;
  const bool varies = owner == "loop" || loop.expressions[0].kind != Expression::kName ||
                      loop.expressions[0].text == owner;
  return varies ? nullptr : &guard;
}

class Interpreter {
 public:
  Interpreter(Entries variables, Heap& heap) : heap_(heap), top_{nullptr, std::move(variables)} {}

  std::string Run(const Block& block) && {
    try {
      Execute(block, top_);
    } catch (const Error& error) {
      throw Error("line ", line_, ": ", error.what());
    }
    return std::move(output_);
  }

 private:
  enum class Flow { kNext, kBreak, kContinue };

  Flow Execute(const Block& block, Scope& scope) {
    const Heap::Level level(heap_);
    for (const Statement& statement : block) {
      heap_.Step();
      line_ = statement.line;
      if (const Flow flow = Execute(statement, scope); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow Execute(const Statement& statement, Scope& scope) {
    const std::vector<Expression>& parts = statement.expressions;
    switch (statement.kind) {
      case Statement::kOutput:
        heap_.Append(output_, ToText(heap_, Evaluate(parts[0], scope)));
        break;
      case Statement::kIf:
        for (size_t i = 0; i < statement.blocks.size(); ++i) {
          if (i == parts.size() || Evaluate(parts[i], scope).Truthy()) {
            return Execute(statement.blocks[i], scope);
          }
        }
        break;
      case Statement::kFor:
        return ExecuteFor(statement, scope);
      case Statement::kSet:
        Assign(parts[0], Evaluate(parts[1], scope), scope);
        break;
      case Statement::kSetBlock:
        Assign(parts[0], Capture(statement.blocks[0], {&scope}), scope);
        break;
      case Statement::kMacro:
        Assign(parts[0], Function{parts[0].text, &statement}, scope);
        break;
      case Statement::kScope:
        heap_.Append(output_, Capture(statement.blocks[0], {&scope}).String());
        break;
      case Statement::kBreak:
        return Flow::kBreak;
      case Statement::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Flow ExecuteFor(const Statement& statement, const Scope& scope) {
    const Expression& target = statement.expressions[0];
    const Expression& filter = statement.expressions[2];
    const std::vector<Value>* items = &Iterate(heap_, Evaluate(statement.expressions[1], scope));
    Scope inner = {&scope};
    if (filter.kind != Expression::kAbsent) {
      std::vector<Value> kept;
      for (const Value& item : *items) {
        Assign(target, item, inner);
        if (Evaluate(filter, inner).Truthy()) heap_.Append(kept, item);
      }
      items = &Iterate(heap_, heap_.NewSequence(std::move(kept)));
    }
    const Expression* const guard = GuardOf(statement);
    for (int64_t index = 0; index < std::ssize(*items); ++index) {
      // Nothing that one round sets reaches the next.
      inner.variables = {{std::string_view("loop"), Loop{items, index}}};
      Assign(target, (*items)[index], inner);
      if (Execute(statement.blocks[0], inner) == Flow::kBreak) break;
      if (guard != nullptr &&
          Evaluate(*guard, scope).Truthy() == statement.blocks[0][0].blocks[0].empty())
        break;
    }
    inner.variables.clear();
    const bool runs_else = items->empty() && statement.blocks.size() > 1;
    return runs_else ? Execute(statement.blocks[1], inner) : Flow::kNext;
  }

  Value Capture(const Block& block, Scope scope) {
    std::string outer = std::exchange(output_, {});
    const int line = line_;
    Execute(block, scope);
    line_ = line;
    return heap_.NewString(std::exchange(output_, std::move(outer)));
  }

  void Assign(const Expression& target, Value value, Scope& scope) {
    const std::string_view name = target.text;
    if (target.kind == Expression::kName) return SetEntry(heap_, scope.variables, name, value);
    if (target.kind == Expression::kAttribute) {
      const Value object = Evaluate(target.operands[0], scope);
      if (!object.Is<Namespace>()) throw Error("cannot set an attribute of ", object.Describe());
      return SetEntry(heap_, *object.As<Namespace>()->entries, name, value);
    }
    const std::vector<Value>& items = Iterate(heap_, value);
    if (items.size() != target.operands.size()) {
      throw Error("cannot unpack ", items.size(), " values into ", target.operands.size(),
                  " names");
    }
    for (size_t i = 0; i < items.size(); ++i) Assign(target.operands[i], items[i], scope);
  }

  Value Evaluate(const Expression& expression, const Scope& scope) {
    const Heap::Level level(heap_);
    const std::string_view text = expression.text;
    const auto operand = [&](size_t i) { return Evaluate(expression.operands[i], scope); };
    switch (expression.kind) {
      case Expression::kAbsent:
        return Undefined();
      case Expression::kNone:
        return None();
      case Expression::kBoolean:
        return expression.integer != 0;
      case Expression::kInteger:
        return expression.integer;
      case Expression::kFloat:
        return expression.number;
      case Expression::kString:
        return text;
      case Expression::kName:
        return LookUp(text, scope);
      case Expression::kKeyword:
        return operand(0);
      case Expression::kAttribute:
        return GetAttribute(heap_, operand(0), text);
      case Expression::kNot:
        return !operand(0).Truthy();
      case Expression::kSign:
        return ApplyOperator(heap_, text, int64_t{0}, operand(0));
      case Expression::kConditional:
        return operand(operand(1).Truthy() ? 0 : 2);
      case Expression::kComparison:
        return EvaluateComparison(expression, scope);
      case Expression::kList:
      case Expression::kTuple:
      case Expression::kDict:
      case Expression::kSlice:
        return EvaluateCollection(expression, scope);
      case Expression::kCall:
      case Expression::kFilter:
      case Expression::kTest:
        return EvaluateCall(expression, scope);
      case Expression::kAnd:
      case Expression::kOr:
      case Expression::kItem:
      case Expression::kBinary:
        break;
    }
    const Value left = operand(0);
    if (expression.kind == Expression::kAnd) return left.Truthy() ? operand(1) : left;
    if (expression.kind == Expression::kOr) return left.Truthy() ? left : operand(1);
    if (expression.kind == Expression::kItem) return GetItem(heap_, left, operand(1));
    return ApplyOperator(heap_, text, left, operand(1));
  }

  Value LookUp(std::string_view name, const Scope& innermost) {
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->parent) {
      if (const Value* value = FindEntry(heap_, scope->variables, name)) return *value;
    }
    return IsGlobalFunction(name) ? Value(Function{name}) : Undefined{name};
  }

  bool EvaluateComparison(const Expression& chain, const Scope& scope) {
    Value left = Evaluate(chain.operands[0], scope);
    for (size_t i = 1; i < chain.operands.size(); ++i) {
      const Expression& link = chain.operands[i];
      const Value right = Evaluate(link.operands[0], scope);
      if (!ApplyOperator(heap_, link.text, left, right).Truthy()) return false;
      left = right;
    }
    return true;
  }

  Value EvaluateCollection(const Expression& expression, const Scope& scope) {
    std::vector<Value> items;
    for (const Expression& item : expression.operands) heap_.Append(items, Evaluate(item, scope));
    if (expression.kind == Expression::kList) return heap_.NewSequence(std::move(items));
    if (expression.kind == Expression::kTuple)
      return heap_.NewSequence(std::move(items), Sequence::kTuple);
    if (expression.kind == Expression::kSlice)
      return Slice(heap_, items[0], items[1], items[2], items[3]);
    Entries entries;
    for (size_t i = 0; i < items.size(); i += 2) SetEntry(heap_, entries, items[i], items[i + 1]);
    return Dict{heap_.NewEntries(std::move(entries))};
  }

  Value EvaluateCall(const Expression& call, const Scope& scope) {
    const Expression& first = call.operands[0];
    const bool is_method = call.kind == Expression::kCall && first.kind == Expression::kAttribute;
    const Value subject = Evaluate(is_method ? first.operands[0] : first, scope);
    Arguments arguments;
    for (size_t i = 1; i < call.operands.size(); ++i) {
      const Expression& argument = call.operands[i];
      if (argument.kind == Expression::kKeyword && argument.text.empty()) {
        const Value mapping = Evaluate(argument, scope);
        if (!mapping.Is<Dict>()) throw Error("** takes a mapping, not ", mapping.Describe());
        heap_.Step(std::ssize(*mapping.As<Dict>()->entries));
        for (const auto& [key, value] : *mapping.As<Dict>()->entries)
          arguments.named.emplace_back(key.String(), value);
      } else if (argument.kind == Expression::kKeyword) {
        arguments.named.emplace_back(argument.text, Evaluate(argument, scope));
      } else {
        arguments.positional.push_back(Evaluate(argument, scope));
      }
    }
    if (call.kind == Expression::kFilter) return ApplyFilter(heap_, call.text, subject, arguments);
    if (call.kind == Expression::kTest) return ApplyTest(heap_, call.text, subject, arguments);
    if (is_method) return CallMethod(heap_, subject, first.text, arguments);
    const auto* function = subject.As<Function>();
    if (function != nullptr && function->macro != nullptr)
      return CallMacro(*function->macro, arguments);
    if (function == nullptr || !IsGlobalFunction(function->name))
      throw Error("cannot call ", subject.Describe());
    return CallGlobalFunction(heap_, function->name, arguments);
  }

  Value CallMacro(const Statement& macro, const Arguments& arguments) {
    Scope scope = {&top_};
    size_t used = 0;
    for (size_t i = 0; i + 1 < macro.expressions.size(); ++i) {
      const Expression& parameter = macro.expressions[i + 1];
      const std::string_view name = parameter.text;
      heap_.Step(1 + std::ssize(arguments.named));
      const bool given =
          i < arguments.positional.size() ||
          std::ranges::any_of(
              arguments.named, [&](const auto& named) { return named.first == name; });
      used += given ? 1 : 0;
      scope.variables.emplace_back(name,
                                   given ? arguments.Get(i, name) : Evaluate(parameter, scope));
    }
    if (used != arguments.positional.size() + arguments.named.size()) {
      throw Error("the macro '", macro.expressions[0].text, "' does not take these arguments");
    }
    return Capture(macro.blocks[0], std::move(scope));
  }

  Heap& heap_;
  Scope top_;
  std::string output_;
  int line_ = 1;
};

}  // namespace

std::string Interpret(const Block& block, Entries variables, Heap& heap) {
  return Interpreter(std::move(variables), heap).Run(block);
}

}  // namespace cohort::jinja
