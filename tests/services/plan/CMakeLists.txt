cohort_test(plan_test cohort_plan)
