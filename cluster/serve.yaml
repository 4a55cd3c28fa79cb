# `stforecast serve` behind a Service. It needs no Ray cluster, only the ServiceAccount of
# kubernetes.yaml. Set YOUR-REGISTRY and YOUR-BUCKET, and create the token first:
#   kubectl create secret generic stforecast-serve --from-literal=token=$(openssl rand -hex 32)
# The server speaks plain HTTP. Terminate TLS at an Ingress before exposing it outside the cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stforecast-serve
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: &labels {app: stforecast-serve}
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: stforecast
      terminationGracePeriodSeconds: 30
      containers:
        - name: serve
          image: YOUR-REGISTRY/stforecast
          command: [stforecast, serve, --host, 0.0.0.0, --port, "8080"]
          ports:
            - {name: http, containerPort: 8080}
          env:
            - {name: STFORECAST_CONFIG, value: "s3://YOUR-BUCKET/configs/city.yaml"}
            - {name: STFORECAST_OUTPUT, value: "s3://YOUR-BUCKET/stforecast"}
            - name: STFORECAST_TOKEN
              valueFrom:
                secretKeyRef: {name: stforecast-serve, key: token}
          resources:
            limits: {cpu: "2", memory: 6Gi}  # the server holds 4.0 GB for 8,600 sensors
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # /health is 503 only until the first forecast, so an outage never removes a pod.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # A pod that waits for the first model is not restarted.
          livenessProbe:
            tcpSocket: {port: http}
            initialDelaySeconds: 120
          lifecycle:
            preStop:  # until the Service has stopped sending requests
              exec: {command: [sleep, "5"]}
---
apiVersion: v1
kind: Service
metadata:
  name: stforecast-serve
spec:
  selector: {app: stforecast-serve}
  ports:
    - {name: http, port: 80, targetPort: http}
