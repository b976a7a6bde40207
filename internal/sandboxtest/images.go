package sandboxtest

import (
	"os"
	"testing"
)

// official holds the public image that each stand-in resembles.
var official = map[string]string{
	"shell":  "alpine:3.20",
	"debian": "debian:trixie-slim",
	"python": "python:3.12-slim",
	"data":   "quay.io/jupyter/scipy-notebook:python-3.12",
	"node":   "node:22-alpine",
	"go":     "golang:1.24-alpine",
	"ruby":   "ruby:3.3-slim",
	"php":    "php:8.3-cli",
	"gcc":    "gcc:14",
	"java":   "eclipse-temurin:21",
}

// imageOf holds the stand-in of each language.
var imageOf = map[string]string{
	"bash": "shell", "python": "python", "node": "node", "typescript": "node", "go": "go",
	"ruby": "ruby", "php": "php", "c": "gcc", "cpp": "gcc", "java": "java",
}

// PublicImages reports whether the suite runs on the official images.
func PublicImages() bool { return os.Getenv("SANDBOXTEST_IMAGES") == "public" }

// Image returns the reference of a stand-in: shell (BusyBox), debian (apt, bash), python,
// data (pandas, matplotlib), node, go, ruby, php, gcc or java.
func Image(t testing.TB, name string) string {
	t.Helper()
	public, known := official[name]
	if !known {
		t.Fatalf("no stand-in is called %q", name)
	}
	if PublicImages() {
		return public
	}
	return provided(t, "REGISTRY") + "/standin/" + name + ":latest"
}

// NeedTypeScript skips a test where the stand-in's Node is too old to run TypeScript.
func NeedTypeScript(t testing.TB) {
	t.Helper()
	if os.Getenv("SANDBOXTEST_OLD_NODE") != "" {
		t.Skip("the stand-in has Debian's Node, which cannot run TypeScript: put micromamba on PATH, or use IMAGES=public")
	}
}
