apiVersion: arraynode.dev/v1alpha1
kind: ArrayNode
metadata:
  name: squares
  labels: {team: maths}
spec:
  items: {range: 30}
  batch: 10
  keepGoing: true
  image: busybox:1.37
  resources: {memory: 48Mi}
  command:
    - sh
    - -ec
    - |
      size=$(( {{item}} % 10 == 9 ? 96 : 1 ))
      echo "taking $size MiB" >&2
      dd if=/dev/zero of=/dev/null bs=${size}M count=1 2> /dev/null
      echo $(( {{item}} * {{item}} ))
