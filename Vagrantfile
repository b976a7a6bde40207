# A Debian machine with cgroup v2, for a host that has none or is not Linux.
# `vagrant up` provisions it and runs the tests; `vagrant provision --provision-with test` runs them again.
Vagrant.configure("2") do |config|
  config.vm.box = "bento/debian-13"
  config.vm.hostname = "sandboxd"
  config.vm.network "forwarded_port", guest: 8099, host: 8099, host_ip: "127.0.0.1"

  config.vm.provider "virtualbox" do |machine|
    machine.cpus = 2
    machine.memory = 4096
  end

  config.vm.provision "machine", type: "shell", inline: "bash /vagrant/scripts/provision vagrant"

  # A shared folder can lack file locks and modes, so the build happens in a copy.
  config.vm.provision "test", type: "shell", privileged: false, inline: <<~SHELL
    set -e
    rm -rf ~/sandboxd
    cp -r /vagrant ~/sandboxd
    make -C ~/sandboxd test
  SHELL
end
