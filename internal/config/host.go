package config

import (
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// fitToHost fills in the settings whose default depends on the machine, unless they were given.
func (c *Config) fitToHost() {
	if c.DataDir == "" {
		c.DataDir = userDataDir()
	}
	if c.TotalMemory == 0 {
		c.TotalMemory = hostMemory() / 5 * 4
	}
	if c.TotalPids == 0 {
		c.TotalPids = min(kernelLimit("pid_max"), kernelLimit("threads-max")) / 2
	}
	if c.MaxConcurrency == 0 {
		c.MaxConcurrency = max(4, c.Concurrency, int(min(int64(4*runtime.NumCPU()), c.TotalMemory/c.Memory)))
	}
	if c.Concurrency == 0 {
		c.Concurrency = min(runtime.NumCPU(), c.MaxConcurrency)
	}
}

// userDataDir is empty for a user with no home.
func userDataDir() string {
	if base := os.Getenv("XDG_DATA_HOME"); filepath.IsAbs(base) {
		return filepath.Join(base, "sandboxd")
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return ""
	}
	return filepath.Join(home, ".local", "share", "sandboxd")
}

func hostMemory() int64 {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // fails only for a bad pointer
	return int64(info.Totalram) * int64(info.Unit)
}

// kernelLimit reads a limit on processes. Where /proc/sys is hidden, it is the kernel's smallest default.
func kernelLimit(name string) int {
	text, _ := os.ReadFile("/proc/sys/kernel/" + name)
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return 32768
	}
	return n
}
