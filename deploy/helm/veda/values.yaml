# redirect: enforced by rules in the pod. Its init step needs NET_ADMIN, which `baseline` refuses.
# gateway: enforced by a NetworkPolicy, if the cluster's network enforces those. Needs a database.
# cooperative: not enforced. A program that ignores the proxy variables is not watched.
mode: redirect

# In redirect mode, blocks DNS too. Clients must then use the proxy variables.
blockDns: false

# Where labelled pods are governed. Each must exist, and none may be the release's own.
namespaces: []

# Refuses a labelled pod in any other namespace, where it would run unwatched.
# Turn this off if the cluster has several releases.
refuseElsewhere: true

image:
  repository: veda
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # For the chart's own pods. An injected pod uses its own.
  pullSecrets: []

# veda.toml. Running pods reload it.
policy: |
  packs = ["llm", "registries", "git-read"]

# VEDA_DATABASE_URL. Without it, each pod has its own limits and ledger, and there is no console.
databaseUrl: ""

# Credentials that the policy names. Each is a variable, and a file in /etc/veda-secret.
secrets: {}

# A Secret of your own in place of `databaseUrl`, `secrets` and the generated keys. It holds
# VEDA_HMAC_KEY, VEDA_SIGNING_KEY and VEDA_DATABASE_URL. It must be in the release's namespace
# and, unless the mode is gateway, in each of `namespaces`.
existingSecret: ""

injector:
  replicas: 2
  tls:
    # A kubernetes.io/tls Secret for RELEASE-injector.NAMESPACE.svc, in place of a generated one.
    existingSecret: ""
    # Its authority, in PEM. Leave it out if a controller fills it in.
    caBundle: ""
  webhookAnnotations: {}
  resources:
    requests: { cpu: 10m, memory: 32Mi }
    limits: { memory: 128Mi }

gateway:
  replicas: 2
  # The `issuer` that `kubectl get --raw /.well-known/openid-configuration` prints.
  issuer: https://kubernetes.default.svc.cluster.local
  # The cluster's resolvers, as NetworkPolicy peers.
  dns:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: kube-system }
      podSelector:
        matchLabels: { k8s-app: kube-dns }
  resources:
    requests: { cpu: 250m, memory: 128Mi }
    limits: { memory: 1Gi }

console:
  # It runs only where there is a database.
  enabled: true
  replicas: 1
  # Where browsers reach it, if not through a forwarded port.
  url: ""
  # Each name's role: viewer or approver. A token is generated for each.
  operators:
    admin: approver
  # A Secret of your own, with each operator's token under their name.
  existingSecret: ""
  resources:
    requests: { cpu: 50m, memory: 128Mi }
    limits: { memory: 1Gi }

# For the chart's own pods.
nodeSelector: {}
tolerations: []
