# Publishes the images and the chart for a tag. docs/operations.md lists the settings that it needs.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read
  packages: write

env:
  REGISTRY: ${{ vars.REGISTRY }}
  REGISTRY_USER: ${{ secrets.REGISTRY_USER || github.actor }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: The tag, the package and the chart have one version
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" pyproject.toml
          grep -Fx "appVersion: \"$version\"" deploy/helm/kvroute/Chart.yaml
          grep -Fx "version: $version" deploy/helm/kvroute/Chart.yaml
      - name: There is a registry to push to
        run: ': "${REGISTRY:?Set the repository variable REGISTRY, such as registry.example/team}"'
      - run: helm lint --strict deploy/helm/kvroute

  images:
    needs: check
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      matrix:
        include:
          - {image: kvroute-router, target: router}
          - {image: kvroute-worker, target: worker}
          - {image: kvroute-worker-cpu, target: worker, cpu: true}
    env:
      IMAGE: ${{ matrix.image }}
      TARGET: ${{ matrix.target }}
      TORCH_INDEX_URL: ${{ matrix.cpu && vars.TORCH_CPU_INDEX_URL || '' }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Build, try and push
        if: ${{ !matrix.cpu || vars.TORCH_CPU_INDEX_URL }}
        env:
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          name=$REGISTRY/$IMAGE:${GITHUB_REF_NAME#v}
          docker build --file deploy/Dockerfile --target "$TARGET" --tag "$name" \
            --build-arg TORCH_INDEX_URL --build-arg EXTRAS=grpc,otel \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          echo Hello | docker run --rm --interactive "$name" serve --engine echo --input stdin
          docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker push "$name"

  chart:
    needs: images
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Package the chart with the images' registry, and push it
        env:
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          sed -i "s|^  registry: \"\"$|  registry: \"$REGISTRY\"|" deploy/helm/kvroute/values.yaml
          helm package deploy/helm/kvroute
          helm registry login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          helm push kvroute-*.tgz "oci://$REGISTRY/charts"
