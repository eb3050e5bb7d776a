cohort_test(rpc_test cohort_rpc cohort_proto)
