cohort_test(rank_test cohort_rank)
