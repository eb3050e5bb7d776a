cohort_test(comm_test cohort_comm)
