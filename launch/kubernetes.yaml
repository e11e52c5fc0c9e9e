# Two pods that train one model. Fill in the image and the volume claim, then: kubectl apply -f launch/kubernetes.yaml
apiVersion: v1
kind: Service
metadata: {name: safedist}
spec:
  clusterIP: None  # Gives each pod a name, such as safedist-0.safedist.
  publishNotReadyAddresses: true
  selector: {job-name: safedist}
---
apiVersion: batch/v1
kind: Job
metadata: {name: safedist}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 4  # An error of the recipe or the code exits with 1. So does a pod whose peer vanished without warning.
  podFailurePolicy:  # The first rule that fits decides.
    rules:
      - action: Ignore  # This pod was preempted, evicted or drained.
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore  # It saved and stopped because the other one was.
        onExitCodes: {containerName: train, operator: In, values: [143]}
      - action: FailJob  # The command line is wrong.
        onExitCodes: {containerName: train, operator: In, values: [2]}
  podReplacementPolicy: Failed  # A new pod starts only after the old one has saved and gone.
  template:
    spec:
      subdomain: safedist
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # One step and one checkpoint must fit.
      containers:
        - name: train
          image: YOUR_IMAGE_WITH_SAFEDIST
          command: [safedist, launch, reid/bot_r50, data.root=/shared/market1501, run.output_dir=/shared/runs/bot_r50]
          args:
            - --resume=auto
            - --nnodes=2
            - --max-restarts=3
            - --rdzv-backend=c10d
            - --rdzv-id=safedist
            - --rdzv-endpoint=safedist-0.safedist:29400
            - --rdzv-conf=read_timeout=600
            - --local-addr=$(POD_IP)
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: YOUR_READ_WRITE_MANY_CLAIM}}
        - {name: shared-memory, emptyDir: {medium: Memory}}  # Loader workers pass batches through it.
