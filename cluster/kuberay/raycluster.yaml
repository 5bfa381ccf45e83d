# A lasting cluster for `raygpt submit`. It grows from a head alone to 8 nodes of 8 GPUs.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raygpt
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: raygpt-token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300 # Long enough for workers to stay between a recipe's stages.
  headGroupSpec:
    serviceType: ClusterIP # Reach it with kubectl port-forward.
    rayStartParams:
      num-cpus: "0" # It runs drivers, and no tasks.
    template:
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        terminationGracePeriodSeconds: 120
        affinity:
          nodeAffinity: # Never on a spot machine: a cluster does not survive its head.
            requiredDuringSchedulingIgnoredDuringExecution:
              nodeSelectorTerms:
                - matchExpressions:
                    - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                    - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                    - {key: cloud.google.com/gke-spot, operator: DoesNotExist}
                    - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
        volumes: &volumes
          - {name: shm, emptyDir: {medium: Memory}}
        containers:
          - name: ray
            image: &image REGISTRY/raygpt:0.1.0
            env: &env
              - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"}
              - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
            envFrom: &secrets # The store's keys, HF_TOKEN and RAYGPT_API_KEY: see docs/cluster.md.
              - secretRef: {name: raygpt}
            volumeMounts: &mounts
              - {name: shm, mountPath: /dev/shm}
            resources:
              limits: {cpu: "4", memory: 32Gi}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          terminationGracePeriodSeconds: 120 # Time for a checkpoint, once the node drains.
          volumes: *volumes
          containers:
            - name: ray
              image: *image
              env: *env
              envFrom: *secrets
              volumeMounts: *mounts
              resources:
                limits: {cpu: "16", memory: 64Gi}
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          terminationGracePeriodSeconds: 120 # Time for a checkpoint, once the node drains.
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          volumes: *volumes
          containers:
            - name: ray
              image: *image
              env: *env
              envFrom: *secrets
              volumeMounts: *mounts
              resources:
                limits: {cpu: "88", memory: 900Gi, nvidia.com/gpu: "8"}
