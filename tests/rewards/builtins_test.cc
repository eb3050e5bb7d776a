#include "rewards/builtins/builtins.h"

#include <algorithm>
#include <fstream>
#include <numeric>
#include <random>
#include <set>

#include "rewards/builtins/edit_distance.h"
#include "rewards/columns.h"
#include "rewards/spec/reward_spec.h"
#include "runtime/base/json.h"
#include "tests/rewards/scoring.h"
#include "tests/support/testing.h"

namespace cohort {
namespace {

v1::Prompt Row(const Json& answer) {
  v1::Prompt prompt;
  prompt.set_columns_json(DumpJson({{"answer", answer}}));
  return prompt;
}

v1::JobSpec JobWith(const std::string& builtin, const std::string& settings = "") {
  v1::JobSpec job = JobFrom("rewards { builtin: '" + builtin + "' " + settings + "}");
  COHORT_CHECK(NormalizeRewards(job).ok());
  return job;
}

double Score(const v1::JobSpec& job, const v1::Prompt& prompt, const ScoredText& completion) {
  const RewardGroup group = {std::make_shared<v1::Prompt>(prompt), {completion}};
  return MakeBuiltin(job, job.rewards(0)).value()->Score(group).value().scores(0).value();
}

double Score(const std::string& builtin, const Json& answer, const std::string& text) {
  return Score(JobWith(builtin), Row(answer), {text});
}

std::vector<Json> ReadLines(const fs::path& path) {
  std::vector<Json> rows;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) rows.push_back(Json::parse(line));
  return rows;
}

std::string Repeat(const std::string& text, int times) {
  std::string result;
  for (int i = 0; i < times; ++i) result += text;
  return result;
}

TEST(ExactMatch, IgnoresOnlySurroundingSpace) {
  EXPECT_EQ(Score("exact_match", " Paris\n", "\tParis "), 1);
  EXPECT_EQ(Score("exact_match", "Paris", "paris"), 0);
  EXPECT_EQ(Score("exact_match", "New York", "NewYork"), 0);
  EXPECT_EQ(Score("exact_match", true, "True"), 1);
  EXPECT_EQ(Score("exact_match", 42, "42"), 1);
  EXPECT_EQ(Score("exact_match", Json::array({"UK", "Britain"}), "Britain"), 1);
}

TEST(ExactMatch, APatternPicksOutTheAnswer) {
  const v1::JobSpec job = JobWith("exact_match", "pattern: '<a>(.*?)</a>'");
  EXPECT_EQ(Score(job, Row("Paris"), {"It is <a>\nParis</a>, not <a>Rome</a>"}), 1);
  EXPECT_EQ(Score(job, Row("Paris"), {"<a>Rome</a> or <a>Paris</a>"}), 0);
  EXPECT_EQ(Score(job, Row("Paris"), {"Paris"}), 0);
}

TEST(EditSimilarity, CountsCharactersNotBytes) {
  EXPECT_DOUBLE_EQ(Score("edit_similarity", "kitten", " sitting\n"), 1 - 3.0 / 7);
  EXPECT_DOUBLE_EQ(Score("edit_similarity", "日本語😀", "日本話😀"), 0.75);
  EXPECT_EQ(Score("edit_similarity", "", " "), 1);
  EXPECT_EQ(Score("edit_similarity", "abc", ""), 0);
  EXPECT_EQ(Score("edit_similarity", "", "abc"), 0);
}

TEST(EditSimilarity, EqualsTheFullTableAcrossWordBoundaries) {
  std::mt19937 random(1);
  const auto draw = [&](int size) {
    std::string text;
    while (text.size() < size) text += "abc"[random() % 3];
    return text;
  };
  for (const int rows : {1, 5, 63, 64, 65, 127, 128, 129, 300}) {
    for (const int columns : {1, 7, 64, 65, 200}) {
      const std::string a = draw(rows), b = draw(columns);
      std::vector<int> above(columns + 1), row(columns + 1);
      std::iota(above.begin(), above.end(), 0);
      for (int i = 1; i <= rows; ++i, above = row) {
        row[0] = i;
        for (int j = 1; j <= columns; ++j) {
          row[j] = std::min({above[j] + 1, row[j - 1] + 1, above[j - 1] + (a[i - 1] != b[j - 1])});
        }
      }
      EXPECT_DOUBLE_EQ(EditSimilarity(a, b), 1 - 1.0 * row.back() / std::max(rows, columns));
    }
  }
}

struct Case {
  const char* reference;
  const char* text;
  double score;
};

TEST(NumericAnswer, FindsAndComparesTheFinalNumber) {
  const Case cases[] = {
      {"18", "9 * 2 = 18 dollars.", 1},
      {"18", "18 is wrong, it is 19", 0},
      {"2 + 3 = 5\n#### 1,200", "The total is $1200.00", 1},
      {"72", "#### 72\nThat took 3 steps.", 1},
      {"72", "#### Step 2\nSo it is 72", 1},
      {"72", "\\boxed{72} after 3 steps", 1},
      {"72", "<answer>72</answer> after 3 steps", 1},
      {"72", "<think>\\boxed{72}</think> no idea", 0},
      {"0.5", "it is 1/2", 1},
      {"\\frac{1}{2}", "about .50", 1},
      {"0.75", "\\boxed{\\dfrac34}", 1},
      {"1200", "\\boxed{1{,}200}", 1},
      {"1/3", "0.333", 0},
      {"-5", "a loss: -$5", 1},
      {"-5", "−5", 1},
      {"5", "-5", 0},
      {"0", "-0.0", 1},
      {"1e-07", "0.0000001", 1},
      {"123456789012345678901234567890", "123456789012345678901234567890.0", 1},
      {"123456789012345678901234567890", "123456789012345678901234567891", 0},
      {"7", "seven", 0},
  };
  for (const Case& c : cases)
    EXPECT_EQ(Score("numeric_answer", c.reference, c.text), c.score) << c.text;
}

TEST(NumericAnswer, ReadsAnAnswerWholeOrNotAtAll) {
  const Case cases[] = {
      {"2", "\\boxed{3\\sqrt{2}}", 0},
      {"2", "so it is $3\\sqrt{2}$.", 0},
      {"2", "it is 3 \\sqrt 2", 0},
      {"2", "it is sqrt(2)", 0},
      {"2", "it is x^2", 0},
      {"2", "it is 2x", 0},
      {"2", "\\boxed{2x}", 0},
      {"2", "\\boxed{2\\pi}", 0},
      {"2", "it is 2 \\pi", 0},
      {"1", "it is x + 1", 0},
      {"1", "it is x-1", 0},
      {"2", "\\boxed{x = 1, y = 2}", 0},
      {"5", "about 5 million", 0},
      {"5", "\\boxed{5 \\text{ million}}", 0},
      {"5", "\\boxed{5 \\text{ 万元}}", 0},
      {"42", "\\boxed{42\\text{ 元}}", 1},
      {"42", "\\boxed{42\\text{ años}}", 1},
      {"500", "\\boxed{₹500}", 1},
      {"3.14", "\\boxed{\\approx 3.14}", 1},
      {"18", "{\"answer\":18}", 1},
      {"18", "It is __18__.", 1},
      {"18", "#### 3. Final answer\nShe makes 18 dollars.", 1},
      {"3", "#### 3. Final answer\nShe makes 18 dollars.", 0},
      {"3", "\\boxed{3\\mathbf{j}}", 0},
      {"5", "\\boxed{5!}", 0},
      {"5", "pages 3-5", 0},
      {"3", "1,2,3", 0},
      {"4", "\\boxed{(3, 4)}", 0},
      {"4", "<answer>3 or 4</answer>", 0},
      {"30", "at 10:30", 0},
      {"1", "so \\boxed{1", 0},
      {"2/3", "\\boxed{2 2/3}", 0},
      {"2/3", "it is 2 2/3", 0},
      {"22/3", "\\boxed{2 2/3}", 0},
      {"12", "\\boxed{1 2}", 0},
      {"1200", "\\boxed{1, 200}", 0},
      {"8/3", "\\boxed{2 2/3}", 1},
      {"8/3", "it is 2 2/3 cups", 1},
      {"18", "#### 1. Add\n9 + 9\n\\boxed{18}", 1},
      {"18", "#### 1. Add\nThat gives 18", 1},
      {"18", "#### 18 eggs", 1},
      {"18", "\\boxed{x = 18}", 1},
      {"18", "\\boxed{\\$18}", 1},
      {"18", "The answer is **18**.", 1},
      {"18", "Answer:18", 1},
      {"18", "She has:\n- 18 apples", 1},
      {"18", "it costs $18/day", 1},
      {"18", "<answer>She has 18 eggs</answer>", 1},
      {"18", "答案是18。", 1},
      {"18", "it is \\(18\\).", 1},
      {"0.5", "it is $\\frac{1}{2}$.", 1},
      {"15", "the area is 15 cm^2", 1},
      {"10000", "\\boxed{10\\,000}", 1},
      {"5000", "\\boxed{5 \\times 10^{3}}", 1},
      {"-3", "\\boxed{−3}", 1},
      {"35", "\\boxed{35 cm}", 1},
      {"5", "\\boxed{5}. I put it in \\boxed{}.", 1},
  };
  for (const Case& c : cases)
    EXPECT_EQ(Score("numeric_answer", c.reference, c.text), c.score) << c.text;
}

TEST(NumericAnswer, RefusesAReferenceThatIsNotOneNumber) {
  const v1::JobSpec job = JobWith("numeric_answer");
  for (const char* reference : {"4\\sqrt{2}", "(3, 4)", "3 or 4", "x+1", "2\\pi", "2023-10-14",
                                "#DIV/0!", "2^{10}", "(3.5)", "3.5-"}) {
    EXPECT_THAT(CheckReference(job.rewards(0), Row(reference)), IsInputError("not one number"))
        << reference;
  }
  EXPECT_THAT(CheckReference(job.rewards(0), Row("12,5")), IsInputError("decimal comma"));
}

TEST(NumericAnswer, TakesNoBoundForANumber) {
  const v1::JobSpec job = JobWith("numeric_answer");
  for (const std::string bound : {"y > 8", "y<8", "y >= 8", "y <= 8", "y != 8", "y \\le 8",
                                  "y\\geq8", "$y \\neq 8$", "y ≥ 8", "y≠8", "8 < y", "8 \\ge y",
                                  "y < -8", "y > \\frac{16}{2}", "[8, \\infty)", "(-\\infty, 8]"}) {
    for (const std::string& text : {bound, "So " + bound + ".", "\\boxed{" + bound + "}",
                                    "<answer>" + bound + "</answer>", "#### " + bound}) {
      EXPECT_THAT(CheckReference(job.rewards(0), Row(text)), IsInputError("not one number"))
          << text;
      EXPECT_EQ(Score("numeric_answer", "8", text) + Score("numeric_answer", "-8", text), 0)
          << text;
    }
  }
  for (const char* reference : {"> 8", "<8", "more than 8", "At least 8", "8 or more", "not 8",
                                "less than or equal to 8"}) {
    EXPECT_THAT(CheckReference(job.rewards(0), Row(reference)), IsInputError("not one number"))
        << reference;
  }
  for (const char* text : {"y = 8", "so -> 8", "so => 8", "<b>8</b>", "8<br>", "Thus:\n> 8",
                           "<<2*4=8>> 8", "As 8 > 3, 8", "She needs at least 8"}) {
    EXPECT_EQ(Score("numeric_answer", "8", text), 1) << text;
  }
}

TEST(Builtins, ReadEveryWayToGroupThousands) {
  const std::string forms[] = {"7250000",           "7,250,000",           "7,\\!250,\\!000",
                               "7,\\! 250,\\! 000", "7, \\! 250, \\! 000", "7{,}250{,}000",
                               "7{,} 250{,} 000",   "7\\,250\\,000",       "7 250 000"};
  for (const std::string& reference : forms) {
    for (const std::string& answer : forms) {
      for (const char* builtin : {"numeric_answer", "boxed_answer"})
        EXPECT_EQ(Score(builtin, reference, "\\boxed{" + answer + "}"), 1) << reference << answer;
      EXPECT_EQ(Score("numeric_answer", reference, "It is $" + answer + "$."), 1) << answer;
    }
    EXPECT_EQ(Score("numeric_answer", "250000", "It is " + reference), 0) << reference;
    EXPECT_EQ(Score("numeric_answer", "0", "It is " + reference), 0) << reference;
  }
}

TEST(Builtins, GradeWhatFollowsTheThoughtOfEveryFamily) {
  const Case cases[] = {{"4", "exact_match"}, {"4", "edit_similarity"}, {"4", "numeric_answer"}};
  for (const auto& [open, close] :
       {std::pair<std::string, std::string>("<think>\n", "</think>\n\n"),
        {"<|channel>thought\n", "<channel|>"},
        {"[THINK]", "[/THINK]"}}) {
    for (const Case& c : cases) {
      v1::Prompt prompt = Row(c.reference);
      EXPECT_EQ(Score(JobWith(c.text), prompt, {open + "maybe 7 or 12" + close + "4"}), 1) << open;
      EXPECT_EQ(Score(JobWith(c.text), prompt, {open + "4"}), 0) << open;
      EXPECT_EQ(
          Score(JobWith(c.text, "pattern: 'is (.)'"), prompt, {open + "is 7" + close + "is 4"}), 1);
      prompt.set_text("model\n" + open);
      EXPECT_EQ(Score(JobWith(c.text), prompt, {"maybe 12" + close + "4"}), 1) << open;
      EXPECT_EQ(Score(JobWith(c.text), prompt, {"4"}), 0) << open;
    }
    const std::string whole = open + "hm" + close + "4";
    EXPECT_EQ(Score("exact_match", whole, whole), 1) << open;
    EXPECT_EQ(Score(JobWith("think_format"), {}, {whole}), 1) << open;
    EXPECT_EQ(Score(JobWith("think_format"), {}, {open + "hm"}), 0) << open;
  }
}

TEST(Builtins, FindNoAnswerInAThoughtThatIsNotClosed) {
  const Case cases[] = {
      {"4", "numeric_answer"}, {"4", "boxed_answer"}, {R"({"a": 4})", "json_fields"}};
  const std::string draft = R"(it may be {"a": 4} or \boxed{4})";
  for (const Case& c : cases) {
    for (const char* settings : {"", "pattern: 'may be (.*)'"}) {
      const v1::JobSpec job = JobWith(c.text, settings);
      v1::Prompt prompt = Row(c.reference);
      EXPECT_EQ(Score(job, prompt, {draft}), 1) << c.text;
      EXPECT_EQ(Score(job, prompt, {"<think>" + draft}), 0) << c.text;
      EXPECT_EQ(Score(job, prompt, {"<think>" + draft + "</think> no idea"}), 0) << c.text;
      prompt.set_text("<|im_start|>assistant\n<think>\n");
      EXPECT_EQ(Score(job, prompt, {draft}), 0) << c.text;
      EXPECT_EQ(Score(job, prompt, {"hm</think>" + draft}), 1) << c.text;
    }
  }
}

TEST(NumericAnswer, AgreesWithTheMarksOfGsm8k) {
  SHARED_FILE_OR_SKIP(path, "data/gsm8k/example_model_solutions.jsonl");
  const v1::JobSpec job = JobWith("numeric_answer");
  int marks = 0, agreed = 0;
  for (const Json& row : ReadLines(path)) {
    for (const Json& attempt : row) {
      if (!attempt.is_object()) continue;
      ++marks;
      agreed += Score(job, Row(row["ground_truth"]), {attempt["solution"]}) ==
                attempt["is_correct"].get<bool>();
    }
  }
  RecordProperty("agreed", agreed);
  EXPECT_EQ(marks, 5276);
  EXPECT_GE(agreed, 0.995 * marks);
}

TEST(BoxedAnswer, AcceptsOtherSpellingsAndNothingElse) {
  const Case cases[] = {
      {"\\frac{\\sqrt{3}}{3}", "so $\\boxed{\\dfrac{\\sqrt3}3}$.", 1},
      {"\\frac{1}{2}", "\\boxed{0.5}", 1},
      {"0.5", "\\boxed{2/4}", 1},
      {"-\\frac{3}{8}", "\\boxed{\\frac{-3}{8}}", 1},
      {"137 \\frac{1}{2}", "\\boxed{137.5}", 1},
      {"\\frac{1}{23}", "\\boxed{\\frac{12}{3}}", 0},
      {"\\frac{1}{3}", "\\boxed{0.333}", 0},
      {"\\frac{1}{0}", "\\boxed{\\frac{2}{0}}", 0},
      {"\\left( \\frac{3}{2}, -13 \\right)", "\\boxed{(1.5,-13)}", 1},
      {"(3,4]", "\\boxed{(3,4)}", 0},
      {"(3,4)", "\\boxed{(4,3)}", 0},
      {"\\{1,2\\}", "\\boxed{\\{1, 2\\}}", 1},
      {"\\$32,\\!348", "\\boxed{32348}", 1},
      {"90^\\circ", "\\boxed{90^{\\circ}}", 1},
      {"15\\mbox{ cm}^2", "\\boxed{15}", 1},
      {"\\text{east}", "\\boxed{east}", 1},
      {"yes", "\\boxed{\\text{Yes}}", 1},
      {"ab", "\\boxed{AB}", 0},
      {"x \\le 3", "\\boxed{x \\leq 3}", 1},
      {"x \\le 3", "\\boxed{x \\geq 3}", 0},
      {"4:30 \\text{ AM}", "\\boxed{4:30 \\text{ PM}}", 0},
      {"10\\%\\text{ decrease}", "\\boxed{10\\%\\text{ increase}}", 0},
      {"5\\text{ minutes}", "\\boxed{5\\text{ hours}}", 0},
      {"5\\text{ m}", "\\boxed{5\\text{ m/s}}", 0},
      {"3\\mathbf{k}", "\\boxed{3\\mathbf{j}}", 0},
      {"18", "\\boxed{18\\mathbf{ cm}}", 1},
      {"75", "\\boxed{75^\\circ F}", 1},
      {"75^{\\circ}F", "\\boxed{75°F}", 1},
      {"75^\\circ\\text{F}", "\\boxed{75 °F}", 1},
      {"75^\\circ F", "\\boxed{75^\\circ C}", 0},
      {"75", "\\boxed{75F}", 0},
      {"\\frac{2}{x}(x+1)", "\\boxed{2/x(x+1)}", 0},
      {"(x+1)\\frac{-x}{2}", "\\boxed{(x+1)-x/2}", 0},
      {"25", "\\boxed{25\\text{°C}}", 1},
      {"25", "\\boxed{25\\,\\mathrm{ °F}}", 1},
      {"25", "\\boxed{25\\text{°}}", 1},
      {"2", "\\boxed{2\\mathbf{AB}}", 0},
      {"\\sin(x)+\\cos(x)", "\\boxed{\\sin(x)\\cos(x)}", 0},
      {"(x+1)(x-2)", "\\boxed{(x+1)+(x-2)}", 0},
      {"\\frac{1\\pm\\sqrt{5}}{2}", "\\boxed{1\\pm\\sqrt{5}/2}", 0},
      {"\\frac{1\\pm\\sqrt{5}}{2}", "\\boxed{(1\\pm\\sqrt{5})/2}", 1},
      {"\\frac{x}{2/3}", "\\boxed{x/2/3}", 0},
      {"[1,\\infty)", "\\boxed{[1,+\\infty)}", 1},
      {"[1,\\infty)", "\\boxed{[1,-\\infty)}", 0},
      {"\\frac{\\pi}{2}", "\\boxed{π/2}", 1},
      {"\\frac{1+\\sqrt{5}}{2}", "\\boxed{(1+\\sqrt5)/2}", 1},
      {"\\frac{1+\\sqrt{5}}{2}", "\\boxed{1+\\sqrt5/2}", 0},
      {"\\frac{1}{2\\pi}", "\\boxed{1/2\\pi}", 0},
      {"5\\text{ hours}", "\\boxed{5\\text{ hr}}", 1},
      {"5\\text{ minutes}", "\\boxed{5\\text{ min}}", 1},
      {"5\\mbox{ inches}^2", "\\boxed{5\\text{ sq in}}", 1},
      {"5\\text{ mph}", "\\boxed{5\\text{ miles/hour}}", 1},
      {"5\\text{ cm}", "\\boxed{5\\text{ centimetres}}", 1},
      {"\\text{east}", "\\boxed{\\text{west}}", 0},
      {"x=5", "\\boxed{5}", 1},
      {"x=5", "\\boxed{y=5}", 0},
      {"2^{10}", "\\boxed{2^10}", 0},
      {"It is \\boxed{7}.", "\\fbox{7}", 1},
      {"22/3", "\\boxed{2 2/3}", 0},
      {"1,200", "\\boxed{1, 200}", 0},
      {"(1,200)", "\\boxed{(1, 200)}", 1},
      {"-3", "\\boxed{−3}", 1},
      {"35", "\\boxed{35 cm}", 1},
      {"35 m", "\\boxed{35 cm}", 0},
      {"3", "\\boxed{3 x}", 0},
      {"3", "\\boxed{3\\mathrm{i}}", 0},
      {"B", "\\boxed{(B)}", 1},
      {"B", "\\boxed{(C)}", 0},
      {"5", "\\boxed{5}. I put it in \\boxed{}.", 1},
      {"7", "7", 0},
      {"7", "\\boxed{7", 0},
      {"7", "\\boxed{}", 0},
      {"7", "\\boxed{7} or \\boxed{8}", 0},
      {"7", "\\boxed{7 \\text{ or } 8}", 0},
  };
  for (const Case& c : cases)
    EXPECT_EQ(Score("boxed_answer", c.reference, c.text), c.score) << c.text;
}

TEST(BoxedAnswer, AcceptsEachSolutionOfMath500ForItsOwnAnswerAlone) {
  SHARED_FILE_OR_SKIP(path, "data/math500/test.jsonl");
  const std::vector<Json> rows = ReadLines(path);
  ASSERT_EQ(rows.size(), 500);
  const v1::JobSpec job = JobWith("boxed_answer");
  for (size_t i = 0; i < rows.size(); ++i) {
    const Json& answer = rows[i]["answer"];
    EXPECT_EQ(Score(job, Row(answer), {rows[i]["solution"]}), 1) << answer;
    size_t next = i;
    // One 5 is followed by x=5, which is the same answer.
    while (rows[next]["answer"] == answer || rows[next]["answer"] == "x=" + AsText(answer)) {
      next = (next + 1) % rows.size();
    }
    EXPECT_EQ(Score(job, Row(rows[next]["answer"]), {rows[i]["solution"]}), 0) << answer;

    std::string near_miss = answer;
    const size_t digit = near_miss.find_last_of("0123456789");
    if (digit == std::string::npos) continue;
    near_miss[digit] = near_miss[digit] == '7' ? '3' : '7';
    if (near_miss.ends_with("}^7")) continue;  // The power of a unit.
    EXPECT_EQ(Score(job, Row(near_miss), {rows[i]["solution"]}), 0) << near_miss;
  }
}

TEST(JsonFields, GivesCreditForEachField) {
  const char* const form = R"({"name": "Ann", "total": 12, "to": {"city": "Oslo", "zip": "0150"}})";
  const Case cases[] = {
      {form, R"({"to": {"zip": "0150", "city": " Oslo"}, "total": 12.0, "name": "Ann", "x": 1})",
       1},
      {form,
       "Here {it} is:\n```json\n{\"name\": \"Ann\", \"note\": \"}\\\"\", \"total\": \"12\"}\n```",
       0.5},
      {form, R"({"name": "Bob", "to": {"city": "Oslo", "zip": 150}})", 0.25},
      {form, R"({"name": "Ann", "to": "Oslo"})", 0.25},
      {form, R"({"name": "Ann")", 0},
      {R"({"items": [1, 2], "fax": null})", R"({"items": [1, 2]})", 1},
      {R"({"a": "12.50"})", R"({"a": 12.50}, or {} for none)", 1},
      {R"({"a": 12.5})", R"({"a": "12.51"})", 0},
      {R"({"a": 1, "b": null})", "{}", 0},
      {R"({"a": 1, "b": null})", R"({"a": 1, "b": 2})", 0.5},
      {R"({"items": [1, 2]})", R"({"items": [1, 2, 3, 4]})", 0.5},
  };
  for (const Case& c : cases) {
    EXPECT_EQ(Score("json_fields", c.reference, c.text), c.score) << c.text;
    EXPECT_EQ(Score("json_fields", Json::parse(c.reference), c.text), c.score) << c.text;
  }
}

TEST(Regex, SearchesTheWholeText) {
  const v1::JobSpec job = JobWith("regex", R"(pattern: 'a.b\\d+$')");
  EXPECT_EQ(Score(job, {}, {"so a\nb12"}), 1);
  EXPECT_EQ(Score(job, {}, {"a-b12 and more"}), 0);
}

TEST(ThinkFormat, TheTemplateMayOpenTheTag) {
  v1::Prompt opened;
  opened.set_text("assistant\n<think>\n");
  EXPECT_EQ(Score(JobWith("think_format"), opened, {"hm</think>4"}), 1);
  EXPECT_EQ(Score(JobWith("think_format"), opened, {"<think>hm</think>4"}), 0);
  EXPECT_EQ(Score(JobWith("think_format"), {}, {"hm</think>4"}), 0);
}

TEST(Random, DependsOnSeedRowAndIdsAlone) {
  v1::JobSpec job = JobWith("random");
  v1::Prompt row;
  const double first = Score(job, row, {"a", {1, 2}});
  EXPECT_EQ(Score(job, row, {"b", {1, 2}}), first);
  std::set<double> scores = {first, Score(job, row, {"a", {2, 1}})};
  row.set_row(1);
  scores.insert(Score(job, row, {"a", {1, 2}}));
  job.set_seed(1);
  scores.insert(Score(job, row, {"a", {1, 2}}));
  EXPECT_EQ(scores.size(), 4);

  std::vector<int> quarters(4);
  for (int id = 0; id < 4000; ++id) ++quarters.at(4 * Score(job, row, {"", {id}}));
  EXPECT_THAT(quarters, testing::Each(testing::AllOf(testing::Gt(900), testing::Lt(1100))));
}

// Quadratic time on these would take hours, and recursion would overflow the stack.
TEST(Builtins, FinishOnDegenerateOutput) {
  const v1::JobSpec backtracking = JobWith("regex", "pattern: '^(a+)+$'");
  for (const char* const piece : {"\\boxed{", "{", "{\"a\":", "{}", "9", "1,", "1/", "#", "\\frac",
                                  "\\text{a}", "<think>", "a", "\\", "-."}) {
    const std::string text = "\\boxed{" + Repeat(piece, 300'000) + "!}";
    EXPECT_EQ(Score("boxed_answer", "5", text), 0) << piece;
    EXPECT_EQ(Score("numeric_answer", "5", text), 0) << piece;
    EXPECT_EQ(Score("json_fields", R"({"b": 5})", text), 0) << piece;
    EXPECT_EQ(Score("edit_similarity", "5", text), 0) << piece;
    EXPECT_EQ(Score(JobWith("think_format"), {}, {text}), 0) << piece;
    EXPECT_EQ(Score(backtracking, {}, {text.substr(7)}), 0) << piece;
  }
}

TEST(CheckRewardColumns, NamesWhatARowLacksWithoutQuotingIt) {
  EXPECT_OK(CheckRewardColumns(JobWith("think_format"), {}));
  EXPECT_THAT(CheckRewardColumns(JobWith("exact_match", "column: 'gold'"), Row("x")),
              IsInputError("reward exact_match: the row has no column \"gold\""));
  EXPECT_THAT(CheckRewardColumns(JobWith("exact_match"), Row(nullptr)), IsInputError("is null"));
  EXPECT_THAT(CheckRewardColumns(JobWith("json_fields"), Row("x")), IsInputError("no JSON fields"));
  EXPECT_EQ(CheckRewardColumns(JobWith("numeric_answer"), Row("private")).message(),
            "reward numeric_answer: the row's column \"answer\" holds no number.");

  const v1::JobSpec nested = JobWith("exact_match", "column: 'answer.all.1'");
  EXPECT_EQ(Score(nested, Row(Json::parse(R"({"all": ["a", "b"]})")), {"b"}), 1);
}

}  // namespace
}  // namespace cohort
