# A run on four nodes of eight GPUs: sixteen replicas, and a trainer of sixteen ranks with a sharded copy on each node.
# It needs KubeRay 1.6 or later, a ReadWriteMany claim `baton-shared`, and an image in a registry that the cluster can
# pull from. The secret `baton-keys` holds BATON_API_KEY, BATON_CONTROL_KEY and, for a gated model, HF_TOKEN.
#
#   export BATON_IMAGE=YOUR_REGISTRY/baton-rl:0.1.0
#   docker build --file deploy/Dockerfile --build-arg EXTRAS=vllm,vision,cluster --tag "$BATON_IMAGE" .
#   docker push "$BATON_IMAGE"
#   envsubst '$BATON_IMAGE' < deploy/kuberay.yaml | kubectl apply --filename -
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: baton
spec:
  entrypoint: >-
    baton train long_responses ray.address=auto run_dir=/shared/runs/long_responses
    rollout.replicas=16 trainer.ranks=16 trainer.shard_size=8
  entrypointNumCpus: 4  # The head offers none, so the driver runs on a worker.
  shutdownAfterJobFinishes: true
  backoffLimit: 3  # A new try resumes from the last checkpoint.
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray does not start without a token. KubeRay makes one, and gives it to every pod.
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata: &labelled {labels: {app: baton}}
        spec:
          containers:
            - name: head
              image: &image ${BATON_IMAGE}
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
                env:  # Add your network's NCCL_* settings here, such as NCCL_IB_HCA and NCCL_SOCKET_IFNAME.
                  - {name: HF_HOME, value: /shared/cache}
                  - {name: NCCL_DEBUG, value: WARN}
                envFrom: [{secretRef: {name: baton-keys}}]
                resources:
                  limits:
                    cpu: "64"
                    memory: 512Gi
                    nvidia.com/gpu: 8
                    # Use the name that your RDMA device plugin offers. Without RDMA, remove the line.
                    # The container runtime must also leave memlock unlimited (containerd: LimitMEMLOCK=infinity).
                    rdma/ib: 1
                volumeMounts:
                  - {name: shared, mountPath: /shared}
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - {name: shared, persistentVolumeClaim: {claimName: baton-shared}}
              - {name: shared-memory, emptyDir: {medium: Memory}}
---
# NCCL has no key, and Ray's token travels in the clear, so only the run's own pods may reach the workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton
spec:
  podSelector: {matchLabels: {app: baton}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: baton}}}]
    # The job's submitter and the operator call the head. Helm and kustomize both give the operator this label.
    - ports: [{port: 8265}]
      from:
        - podSelector: {matchLabels: {job-name: baton}}
        - namespaceSelector: {}
          podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}
