version: v2
clean: true
inputs:
  - directory: ../../proto
    paths:
      - ../../proto/keylane/v1/admin.proto
      - ../../proto/keylane/v1/cluster.proto
      - ../../proto/keylane/v1/error.proto
      - ../../proto/keylane/v1/producer.proto
      - ../../proto/keylane/v1/worker.proto
  - directory: proto
plugins:
  - local: protoc-gen-ts_proto
    out: src/generated
    strategy: all
    opt:
      - annotateFilesWithVersion=false
      - enumsAsLiterals=true
      - env=node
      - exportCommonSymbols=false
      - importSuffix=.js
      - outputJsonMethods=false
      - outputServices=generic-definitions
      - removeEnumPrefix=true
      - stringEnums=true
      - useExactTypes=false
