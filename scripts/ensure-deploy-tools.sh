#!/bin/sh
# Puts into $1 the programs that tests/deploy needs and PATH lacks. For Debian with micromamba, after
# `apt-get update`. Elsewhere, install them yourself: docker compose, prometheus, promtool, nginx and wget.
# With `cluster` as $2, also those that `make test-deploy` needs for Kubernetes.
set -eu
bin=$(cd "$1" && pwd)
tools=$(dirname "$bin")/deploy-tools

lacks() {
    ! command -v "$1" >/dev/null && [ ! -x "$bin/$1" ]
}

# Debian 12's Compose is the retired version 1.
for program in docker-compose wget; do
    if lacks "$program"; then
        micromamba create -q -y -p "$tools/$program" --override-channels -c conda-forge "$program"
        ln -sf "$tools/$program/bin/$program" "$bin/"
    fi
done

# conda-forge's package has no promtool. Unpacked, since installing it would start a server.
if lacks prometheus || lacks promtool; then
    mkdir -p "$tools/prometheus"
    cd "$tools/prometheus"
    # Newer releases of Debian have a package for each.
    for package in prometheus $(apt-cache pkgnames promtool); do
        apt-get -qq -o "APT::Sandbox::User=$(id -un)" download "$package"
        dpkg-deb -x "$package"_*.deb .
        rm "$package"_*.deb
    done
    ln -sf "$PWD/usr/bin/prometheus" "$PWD/usr/bin/promtool" "$bin/"
fi

if lacks nginx; then
    mkdir -p "$tools/nginx"
    cd "$tools/nginx"
    apt-get -qq -o "APT::Sandbox::User=$(id -un)" download nginx
    dpkg-deb -x nginx_*.deb .
    rm nginx_*.deb
    ln -sf "$PWD/usr/sbin/nginx" "$bin/"
fi

if [ "${2:-}" = cluster ]; then
    micromamba create -q -y -p "$tools/cluster" --override-channels -c conda-forge \
        kubernetes-server kubernetes-client kubernetes-helm etcd
    for program in etcd kube-apiserver kube-controller-manager kubectl helm; do
        ln -sf "$tools/cluster/bin/$program" "$bin/"
    done
    if lacks bwrap || lacks dnsmasq || lacks ip || lacks openssl; then
        apt-get install -qq -y --no-install-recommends bubblewrap dnsmasq-base iproute2 openssl
    fi
fi
