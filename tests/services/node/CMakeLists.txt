cohort_test(node_test cohort_node)
