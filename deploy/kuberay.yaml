# A run on four nodes of eight GPUs: eight replicas of two GPUs, and a trainer of sixteen ranks.
# It needs the KubeRay operator, the image built with EXTRAS=vllm,vision,cluster, a ReadWriteMany
# claim `baton-shared`, and a secret `baton-keys` with BATON_API_KEY and BATON_CONTROL_KEY.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: baton
spec:
  entrypoint: >-
    baton train gsm8k_grpo ray.address=auto run_dir=/shared/runs/gsm8k
    rollout.replicas=8 rollout.tensor_parallel_size=2 trainer.ranks=16
  entrypointNumCpus: 4  # The head offers none, so the driver runs on a worker.
  shutdownAfterJobFinishes: true
  backoffLimit: 3  # A new try resumes from the last checkpoint.
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata: &labelled {labels: {app: baton}}
        spec:
          containers:
            - name: head
              image: &image baton-rl
              resources: {limits: {cpu: "4", memory: 16Gi}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata: *labelled
          spec:
            securityContext: {runAsNonRoot: true, fsGroup: 1000}
            containers:
              - name: worker
                image: *image
                env: [{name: HF_HOME, value: /shared/cache}]
                envFrom: [{secretRef: {name: baton-keys}}]
                resources: {limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: 8}}
                volumeMounts:
                  - {name: shared, mountPath: /shared}
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - {name: shared, persistentVolumeClaim: {claimName: baton-shared}}
              - {name: shared-memory, emptyDir: {medium: Memory}}
---
# Ray and NCCL have no keys, so only the run's own pods may reach the workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton
spec:
  podSelector: {matchLabels: {app: baton}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: baton}}}]
    # The operator and the job's submitter call the head.
    - ports: [{port: 8265}]
      from:
        - podSelector: {matchLabels: {job-name: baton}}
        - namespaceSelector: {}
          podSelector: {matchLabels: {app.kubernetes.io/name: kuberay-operator}}
