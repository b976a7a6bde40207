package faults

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// Processes come and go while these read /proc, so what cannot be read counts as gone.

type process struct {
	pid  int
	name string
}

func children(pid int) (found []process) {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	for _, list := range lists {
		text, _ := os.ReadFile(list)
		for _, field := range strings.Fields(string(text)) {
			child, _ := strconv.Atoi(field)
			found = append(found, process{child, status(child, "Name")})
		}
	}
	return found
}

func descendants(pid int) (found []process) {
	for _, child := range children(pid) {
		found = append(append(found, child), descendants(child.pid)...)
	}
	return found
}

// status returns the first word of a line of /proc/PID/status.
func status(pid int, key string) (word string) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut("\n"+string(text), "\n"+key+":")
	_, _ = fmt.Sscan(rest, &word)
	return word
}

func memory(pid int, key string) int {
	kib, _ := strconv.Atoi(status(pid, key))
	return kib << 10
}

func descriptors(pid int) (targets []string) {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, link := range links {
		if target, err := os.Readlink(link); err == nil {
			targets = append(targets, target)
		}
	}
	return targets
}

func mountPoints(pid int) (points []string) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", pid))
	for line := range strings.Lines(string(text)) {
		points = append(points, strings.Fields(line)[4])
	}
	return points
}
