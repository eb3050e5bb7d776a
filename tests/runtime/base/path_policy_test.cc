#include "runtime/base/path_policy.h"

#include "tests/support/testing.h"

namespace cohort {
namespace {

TEST(PathPolicy, LinksAndDotsCannotLeaveTheRoot) {
  const Scratch scratch;
  const fs::path root = scratch.Write("data/rows", "").parent_path();
  scratch.Write("data-private/secret", "");
  fs::create_symlink("../data-private", root / "out");
  fs::create_symlink("../missing", root / "dangling");
  fs::create_symlink("loop", root / "loop");
  fs::create_symlink("rows", root / "alias");
  const PathPolicy policy({root});
  for (const char* name : {"rows", "alias", "new/folder", "."})
    EXPECT_OK(policy.Check(root / name));
  for (const char* name :
       {"..", "../data-private/secret", "out/secret", "new/../out/x", "dangling", "loop"}) {
    EXPECT_THAT(policy.Check(root / name), IsInputError("outside")) << name;
  }
}

}  // namespace
}  // namespace cohort
