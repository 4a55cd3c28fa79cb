# A KubeRay cluster, and a CronJob that submits the nightly job to it. Set YOUR-REGISTRY, YOUR-BUCKET
# and YOUR-ACCOUNT, and create the token first:
#   kubectl create secret generic stforecast-ray --from-literal=token=$(openssl rand -hex 32)
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stforecast
  annotations:  # a role with cluster/bucket-policy.json, instead of access keys
    eks.amazonaws.com/role-arn: arn:aws:iam::YOUR-ACCOUNT:role/stforecast-worker
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: stforecast
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    serviceType: ClusterIP  # the dashboard is reached inside the cluster only, with the token
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        serviceAccountName: stforecast
        containers:
          - name: ray
            image: YOUR-REGISTRY/stforecast
            resources:
              limits: {cpu: "2", memory: 8Gi}
            env: &env
              - {name: STFORECAST_CONFIG, value: "s3://YOUR-BUCKET/configs/city.yaml"}
              - {name: STFORECAST_OUTPUT, value: "s3://YOUR-BUCKET/stforecast"}
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: stforecast-ray, key: token}
  workerGroupSpecs:
    - groupName: workers
      replicas: 1
      minReplicas: 1  # it does not autoscale: set all three for more workers
      maxReplicas: 1
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: stforecast
          containers:
            - name: ray
              image: YOUR-REGISTRY/stforecast
              resources:
                limits: {cpu: "4", memory: 16Gi}
              env: *env
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: stforecast-nightly
spec:
  schedule: "15 3,5 * * *"  # the job is idempotent; the second attempt is for a late export
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 6600  # for all attempts; submit.py stops its job when the pod is terminated
      podFailurePolicy:  # a job that timed out or was stopped is not submitted again
        rules:
          - {action: FailJob, onExitCodes: {operator: In, values: [124, 125]}}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: submit
              image: YOUR-REGISTRY/stforecast
              command: [python, cluster/submit.py, --address, "http://stforecast-head-svc:8265", --timeout, 100m]
              args: [--, python, jobs/nightly.py]
              env:
                - {name: RAY_AUTH_MODE, value: token}
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: stforecast-ray, key: token}
