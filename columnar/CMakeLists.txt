# Nothing links this. It is loaded for the first file that needs it, so all else runs without Arrow.
cohort_library(columnar USES data PRIVATE wheel::arrow)
