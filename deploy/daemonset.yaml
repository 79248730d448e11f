# One server on each GPU node. It has not run in a cluster: see docs/hosts.md.
# Push the image of the Containerfile and name it below, and make the tokens first:
#   kubectl create secret generic vramscope --from-literal=token=… --from-literal=look-token=…
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vramscope
spec:
  selector:
    matchLabels: {app: vramscope}
  template:
    metadata:
      labels: {app: vramscope}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # It sees every GPU through the runtime, and takes none from the scheduler.
      runtimeClassName: nvidia
      # NVML lists the node's PIDs, and probes are reached through /proc/PID/root.
      hostPID: true
      containers:
        - name: vramscope
          image: vramscope
          args: [serve, --host, 0.0.0.0, --port, "8642", --allow-host, $(POD_IP), --data-dir, /var/lib/vramscope]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: VRAMSCOPE_TOKEN, valueFrom: {secretKeyRef: {name: vramscope, key: token}}}
            - {name: VRAMSCOPE_LOOK_TOKEN, valueFrom: {secretKeyRef: {name: vramscope, key: look-token}}}
            # On nodes with MIG, enable this line, and add SYS_ADMIN to the capabilities below.
            # - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
          ports:
            - {name: http, containerPort: 8642}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
          securityContext:
            capabilities: {add: [SYS_PTRACE]}
            appArmorProfile: {type: Unconfined}
          resources:
            requests: {cpu: 20m, memory: 64Mi}
          volumeMounts:
            - {name: history, mountPath: /var/lib/vramscope}
      volumes:
        - {name: history, hostPath: {path: /var/lib/vramscope, type: DirectoryOrCreate}}
