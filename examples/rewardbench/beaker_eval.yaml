# `engine beaker` fills in each job's name, command and GPUs, and copies the rest.
version: v2
budget: my-org/my-budget
tasks:
  - image:
      beaker: <image>
    command: [/bin/sh, -c]
    envVars:
      - name: CUDA_DEVICE_ORDER
        value: PCI_BUS_ID
      - name: HF_HOME
        value: /cache/huggingface
      - name: HF_TOKEN
        secret: HF_TOKEN
    datasets:
      - mountPath: /cache
        source:
          hostPath: /shared/cache
    result:
      path: /output
    resources:
      gpuCount: 1
    context:
      cluster: my-org/my-cluster
      priority: normal
