find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)
cohort_library(cohort_rpc
  PUBLIC cohort_base protobuf::libprotobuf PkgConfig::grpc
  PRIVATE ${GRPC_REFLECTION} OpenSSL::SSL OpenSSL::Crypto)
